"""Find a model, in a folder or on the Hugging Face hub."""

import dataclasses
import json
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.controller.config.schema import Config, locate
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import loads_its_own_way, values_of
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.runtimes.container import ImagePython, passed_env
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.spec import ContainerSpec, LaunchError

MAX_CONFIG_BYTES = 64 << 20  # a quantised model may list every one of its tensors
_WANTED_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_PRINT_FILE = "import sys; print(open(sys.argv[1], 'rb').read(int(sys.argv[2])).hex())"


@dataclass(frozen=True)
class Model:
    source: str  # a hub name or an absolute folder, which may be one in the container
    shape: ModelShape
    revision: str | None = None
    contained: bool = False  # then its engine downloads it, into whichever cache the container has


def model_of(config: Config, base: Path) -> Model:
    name, token = config.model, config.env.get("HF_TOKEN")
    if (container := config.container_spec) is None:
        return find_model(name, base, config.engine_args, token)
    args = read_args(container.args, base)
    inside = posixpath.normpath(posixpath.join(args.last("--workdir") or "", name))
    on_host = args.on_host(inside)
    if on_host and os.path.isfile(on_host / "config.json"):  # noqa: PTH113 (as below)
        return Model(inside, _read_shape(on_host / "config.json"))
    if name.startswith("/") and (args.mount_over(name) or not os.path.isdir(name)):  # noqa: PTH112
        return Model(inside, _shape_in_image(container, config, base, inside, on_host))
    stated = [Path(config.env[key]) for key in ("HF_HUB_CACHE", "HF_HOME") if key in config.env]
    roots = [*(args.on_host(str(path)) or path for path in stated), *(own.source for own in args.mounts if own.source)]
    caches = [root / below for root in roots for below in ("", "hub", "huggingface/hub", ".cache/huggingface/hub")]
    token = token or args.variables.get("HF_TOKEN")
    return dataclasses.replace(find_model(name, base, config.engine_args, token, caches), contained=True)


def find_model(
    name: str, base: Path, engine_args: Sequence[str], token: str | None, caches: Sequence[Path] = ()
) -> Model:
    """`caches` may be hub caches, beside this user's own."""
    folder = locate(name, base)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return Model(str(folder), _read_shape(folder / "config.json"))
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Refusal(f"model: there is no folder {folder}")
    revision = next(reversed(values_of("--revision", engine_args)), None)

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        readable = [cache for cache in caches if os.access(cache, os.R_OK | os.X_OK)]
        cached = (try_to_load_from_cache(name, "config.json", cache, revision) for cache in (*readable, None))
        path = next((own for own in cached if isinstance(own, str)), None)
        path = path or hf_hub_download(name, "config.json", revision=revision, token=token)
    except Exception as error:  # the hub's client raises many kinds, from several HTTP libraries
        raise Refusal(f"model: there is no folder {folder}, and the hub gave no {name}: {_gist(error)}") from error
    return Model(name, _read_shape(Path(path)), revision)


def fetch(model: Model, engine_args: Sequence[str], token: str | None) -> str:
    """Download a hub model with progress bars, and return what to hand the engine. A cached model needs no network."""
    if Path(model.source).is_absolute() or model.contained or loads_its_own_way(engine_args):
        return model.source

    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            model.source, revision=model.revision, token=token, allow_patterns=_WANTED_FILES, ignore_patterns="onnx/*"
        )
    except Exception as error:
        raise Refusal(f"model: cannot download {model.source}: {_gist(error)}") from error
    return folder if any(Path(folder).glob("*.safetensors")) else model.source  # the engine knows the other formats


def _shape_in_image(
    container: ContainerSpec, config: Config, base: Path, folder: str, on_host: Path | None
) -> ModelShape:
    path, absent = f"{folder}/config.json", f"model: this machine has no {on_host or folder}/config.json"
    if on_host and not os.path.lexists(on_host) and os.access(on_host.parent, os.X_OK):  # Docker would create it
        raise Refusal(f"{absent}, which container.args mount as {path}")
    try:
        image = ImagePython(container, config.python, "cpu", passed_env(container, base) | config.env, base)
        done = image.run(["-Sc", _PRINT_FILE, path, str(MAX_CONFIG_BYTES)])
    except LaunchError as error:
        raise Refusal(f"{absent}, and cannot look inside the image: {error}") from error
    if done.returncode:
        raise Refusal(f"{absent}, and {container.image} has no {path} that it can read")
    return _shape(bytes.fromhex(done.stdout.removesuffix("\n").rpartition("\n")[2]), f"{path} in {container.image}")


def _read_shape(path: Path) -> ModelShape:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise Refusal(f"model: {path}: it is larger than the limit of 64 MiB")
        return _shape(path.read_bytes(), str(path))
    except OSError as error:
        raise Refusal(f"model: {path}: {error.strerror}") from error


def _shape(text: bytes, where: str) -> ModelShape:
    try:
        config = json.loads(text)
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return ModelShape.from_config(config)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"model: {where}: {error}") from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
