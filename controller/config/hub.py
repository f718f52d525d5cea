"""Reach the Hugging Face hub as a config's engine will: with its caches, its endpoint and its token, or offline."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tidegate.controller.config.schema import Config, Placement
from tidegate.workers.engines.inside import hub, weights
from tidegate.workers.engines.looking import last_value
from tidegate.workers.runtimes import mounts
from tidegate.workers.runtimes.container import ImagePython, passed_env
from tidegate.workers.runtimes.run_args import RunArgs, read_args
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import ContainerSpec, LaunchError

_VARIABLE = re.compile(
    r"(HF|HUGGINGFACE|HUGGING_FACE)_\w+|TRANSFORMERS_OFFLINE|XDG_CACHE_HOME|HOME|DO_NOT_TRACK"
    r"|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)"
)
_BELOW_A_MOUNT = ("", "hub", "huggingface/hub", ".cache/huggingface/hub")


class HubError(Exception):
    """The hub's client has not given what was asked for."""


def stated_variables(config: Config, base: Path) -> tuple[dict[str, str], ...]:
    """Return what the config sets for the hub, once for each kind of node."""
    shared: dict[str, str] = {}
    if container := config.container_spec:
        shared = read_args(container.args, base).variables
        with contextlib.suppress(LaunchError):  # an --env-file may be only on the nodes
            shared = passed_env(container, base)
    envs = (shared | config.env | node.env for node in config.placement or [Placement()])
    kinds = dict.fromkeys(tuple((name, env[name]) for name in env if _VARIABLE.fullmatch(name)) for env in envs)
    return tuple(map(dict, kinds))


def read_config(config: Config, base: Path, envs: Sequence[Mapping[str, str]]) -> str:
    """Return the model's `config.json` from any node's cache, or from the hub if no node is offline."""
    wanted = (config.model, last_value("--revision", config.engine_args))
    download_dir = last_value("--download-dir", config.engine_args)
    may_download = not any(map(_is_offline, envs))
    container = config.container_spec
    if container:
        caches = _caches_on_host(read_args(container.args, base), envs, download_dir)
        for folder in hub.snapshots(*wanted, caches):
            with contextlib.suppress(OSError):
                return (folder / "config.json").read_text(errors="replace")
        call = ["read_config", *wanted, download_dir, may_download, False]
        with contextlib.suppress(LaunchError):  # the image may be only on the nodes
            return _call_in_image(container, config, base, envs[0], call)
    for env in envs[1:]:
        with contextlib.suppress(HubError):
            return _call(env, base, ["read_config", *wanted, download_dir, False, False])
    return _call(envs[0], base, ["read_config", *wanted, download_dir, may_download, container is None])


def download(name: str, revision: str | None, base: Path, env: Mapping[str, str]) -> str:
    """Download a model with progress bars, and return its folder."""
    return _call(env, base, ["download", name, revision])


def _is_offline(stated: Mapping[str, str]) -> bool:
    env = {**os.environ, **stated}
    return (env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE") or "").upper() in ("1", "ON", "YES", "TRUE")


def _caches_on_host(args: RunArgs, envs: Sequence[Mapping[str, str]], download_dir: str | None) -> list[str]:
    stated = [folder for env in envs for folder in mounts.stated_hub_folders(env)]
    roots = [args.on_host(folder) or Path(folder) for folder in (*stated, download_dir) if folder]
    roots += [mount.source for mount in args.mounts if mount.source]
    caches = [root / below for root in roots for below in _BELOW_A_MOUNT]
    return [str(cache) for cache in (caches if stated else [*caches, mounts.users_hub_cache()])]


def _call(stated: Mapping[str, str], base: Path, call: Sequence[object]) -> str:
    """Run one call in the hub's client. The client ends with this process, by its standard input."""
    env = {**os.environ, **stated, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    command = [sys.executable, "-P", "-m", hub.__name__]
    folder = base if base.is_dir() else None
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=folder, text=True
    ) as client:
        assert client.stdin is not None and client.stdout is not None
        print(json.dumps(call), file=client.stdin, flush=True)
        output = client.stdout.read()
    if (result := _result(output, env)) is None:
        raise HubError(f"its client ended with status {client.returncode}")
    return result


def _call_in_image(
    container: ContainerSpec, config: Config, base: Path, stated: Mapping[str, str], call: Sequence[object]
) -> str:
    """Run one call in the image, which may have a cache and variables of its own."""
    env = {**passed_env(container, base), **config.env, **stated}
    image = ImagePython(container, config.python, "cpu", env, base, config.model)
    done = image.run(["-m", hub.__name__], json.dumps(call), (hub, weights))
    if (result := _result(done.stdout, env)) is None:
        raise LaunchError(f"{image} has no client for the hub")
    return result


def _result(output: str, env: Mapping[str, str]) -> str | None:
    try:
        answer: dict[str, str] = json.loads(output.strip().rpartition("\n")[2])
    except ValueError:
        return None
    if "error" in answer:
        raise HubError(Secrets.among(env).scrub(answer["error"]))
    return answer["result"]
