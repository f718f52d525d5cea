"""A node's part of the preflight: all that would make this launch fail here, found before any weights load."""

import json
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from tidegate.workers.engines import ENGINES, environments
from tidegate.workers.engines.flags import flags_in, loads_its_own_way
from tidegate.workers.node import devices, network
from tidegate.workers.node.memory import ray_kills_at_bytes
from tidegate.workers.spec import Address, LaunchError, LaunchSpec

CONNECT_TIMEOUT_S = 5
_INDEX = "model.safetensors.index.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_RESIZING_FLAGS = ("--quantization", "-q", "--dtype", "--cpu-offload", "--offload", "--hf-overrides", "--json-model")
_ASK_VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
# The engine's own client knows where its cache is. It prints that if the model can be had from nowhere.
_ASK_HUB = """
import os, sys
from huggingface_hub import constants, scan_cache_dir
if constants.HF_HUB_OFFLINE:
    cached = scan_cache_dir().repos if os.path.isdir(constants.HF_HUB_CACHE) else ()
    print("" if sys.argv[1] in {repo.repo_id for repo in cached} else constants.HF_HUB_CACHE)
"""


@dataclass(frozen=True)
class NodeFacts:
    problems: tuple[str, ...]
    engine_version: str | None
    model_files: dict[str, int] | None  # the sizes of the weights, if the model is a folder here
    total_bytes: int  # of the host
    available_bytes: int
    unified: bool
    ray_kills_at_bytes: int | None
    weights_bytes: int | None = None  # of the whole model once it is loaded, where its files tell


def inspect_node(spec: LaunchSpec, env: Mapping[str, str]) -> NodeFacts:
    problems, python, version, files = [], None, None, None
    try:
        python = environments.find_python(ENGINES[spec.engine], spec.device, spec.python, env)
        version = _ask(python, env, _ASK_VERSION, spec.engine)  # None for a source checkout on the path
    except LaunchError as error:
        problems.append(str(error))
    try:
        if Path(spec.model).is_absolute():
            files = _model_files(spec)
        elif python:
            _require_cached(python, spec, env)
    except LaunchError as error:
        problems.append(f"model: {error}")
    gpus = devices.gpus(env) if spec.device == "cuda" else None
    if gpus is not None and not gpus.count:
        problems.append("Ray lists a GPU here, and CUDA finds none; check the driver and CUDA_VISIBLE_DEVICES")
    problems += _local_problems(spec)
    memory = psutil.virtual_memory()
    unified, kills_at_bytes = gpus is not None and gpus.integrated, ray_kills_at_bytes(memory.total)
    return NodeFacts(
        tuple(problems),
        version,
        files,
        memory.total,
        memory.available,
        unified,
        kills_at_bytes,
        _loaded_bytes(spec, files) if files else None,
    )


def unreachable(addresses: Sequence[Address]) -> dict[str, str]:
    """Why, by host."""

    def fault(address: Address) -> str | None:
        try:
            socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_S).close()
        except OSError as error:
            return f"{address}: {error.strerror or error}"
        return None

    with ThreadPoolExecutor(64) as pool:
        return {address.host: why for address, why in zip(addresses, pool.map(fault, addresses), strict=True) if why}


def _ask(python: Path, env: Mapping[str, str], code: str, argument: str) -> str | None:
    """The last line that the engine's interpreter prints. None if the code fails."""
    try:
        done = subprocess.run([python, "-P", "-c", code, argument], env=env, capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"python: cannot run {python}: {error}") from error
    return None if done.returncode else done.stdout.decode(errors="replace").strip().rpartition("\n")[2]


def _local_problems(spec: LaunchSpec) -> Iterator[str]:
    if spec.node_rank == 0:
        try:
            network.try_bind(spec.listen)
        except OSError as error:
            yield f"listen: cannot serve on {spec.listen}: {error.strerror}"
    try:
        Path(spec.log_path).parent.mkdir(parents=True, exist_ok=True)
        Path(spec.log_path).open("a").close()
    except OSError as error:
        yield f"state_dir: cannot write {spec.log_path}: {error.strerror}"


def _require_cached(python: Path, spec: LaunchSpec, env: Mapping[str, str]) -> None:
    if not loads_its_own_way(spec.engine_args) and (cache := _ask(python, env, _ASK_HUB, spec.model)):
        raise LaunchError(f"HF_HUB_OFFLINE is set, and {spec.model} is not in {cache}")


def _model_files(spec: LaunchSpec) -> dict[str, int] | None:
    folder, own_loading = Path(spec.model), loads_its_own_way(spec.engine_args)
    try:
        (folder / "config.json").open("rb").close()
        if own_loading:  # random weights, or a file for each rank
            return None
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES}
        shards = _shards(folder)
    except OSError as error:
        raise LaunchError(f"{error.filename}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaunchError(f"{folder / _INDEX} is damaged: {error!r}") from error
    if missing := sorted(str(name) for name in shards if not os.access(folder / str(name), os.R_OK)):
        raise LaunchError(f"{folder} lacks {len(missing)} of its {len(shards)} shards, first {missing[0]}")
    if not (shards or any(sizes.values())):
        raise LaunchError(f"{folder} holds no weights")
    return sizes


def _shards(folder: Path) -> set[str]:
    index = folder / _INDEX
    return set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()


def _loaded_bytes(spec: LaunchSpec, files: Mapping[str, int]) -> int | None:
    """A folder may hold the weights twice, in two forms. Both engines load float32 as half of that on a GPU."""
    if any(flag.startswith(_RESIZING_FLAGS) for flag in flags_in(spec.engine_args)):
        return None
    names = _shards(folder := Path(spec.model)) or {"model.safetensors"}
    halved = spec.device != "cpu" and b"float32" in (folder / "config.json").read_bytes()
    return sum(files.get(name, 0) for name in names) >> halved or None
