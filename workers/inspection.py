"""A node's part of the preflight: all that would make this launch fail here, found before any weights load."""

import importlib.util
import inspect
import json
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from tidegate.workers.engines import ENGINES, environments, weights
from tidegate.workers.engines.flags import flags_in, loads_its_own_way
from tidegate.workers.node import devices, network
from tidegate.workers.node.memory import ray_kills_at_bytes
from tidegate.workers.runtimes.interpreter import Interpreter
from tidegate.workers.runtimes.process import open_log
from tidegate.workers.spec import Address, LaunchError, LaunchSpec

CONNECT_TIMEOUT_S = 5
_RESIZING_FLAGS = ("--quantization", "-q", "--dtype", "--cpu-offload", "--offload", "--hf-overrides", "--json-model")
# A source checkout on the path has no version.
_ASK_BUILD = """
import importlib.metadata, importlib.util, json, os, sys
folders = importlib.util.find_spec(sys.argv[1]).submodule_search_locations or ()
versions = (found.version for found in importlib.metadata.distributions(name=sys.argv[1]))
print(json.dumps([next(versions, None), any(os.path.exists(f"{folder}/{sys.argv[2]}") for folder in folders)]))
"""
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
    has_weight_daemon: bool = False  # whether the build has
    holds_weights: bool = False  # whether one runs here, with the weights of this launch


def inspect_node(spec: LaunchSpec, env: Mapping[str, str], own_ports: Collection[int] = ()) -> NodeFacts:
    """`own_ports` are those that this deployment holds, and will give up if it must."""
    problems, python, gpus, found, engine = [], None, None, weights.Weights(), ENGINES[spec.engine]
    version, has_daemon = None, False
    try:
        python = environments.for_launch(engine, spec, env)
        if said := _ask(python, _ASK_BUILD, spec.engine, engine.weight_daemon.marker):
            version, has_daemon = json.loads(said)
        elif spec.container:
            raise LaunchError(f"python: {python} has no {spec.engine} installed")
        if spec.device == "cuda" and spec.container:
            gpus = devices.read_gpus(_ask(python, devices.ASK_CUDA) or "") or devices.Gpus(0, False)
    except LaunchError as error:
        problems.append(str(error))
        python = None
    try:
        if Path(spec.model).is_absolute():
            found = _survey(python, spec)
        elif python:
            _require_cached(python, spec)
    except LaunchError as error:
        problems.append(f"model: {error}")
    if spec.device == "cuda" and not spec.container:
        gpus = devices.gpus(env)
    if gpus is not None and not gpus.count:
        suspect = "the NVIDIA Container Toolkit" if spec.container else "CUDA_VISIBLE_DEVICES"
        problems.append(f"Ray lists a GPU here, and CUDA finds none; check the driver and {suspect}")
    problems += _local_problems(spec, own_ports)
    memory = psutil.virtual_memory()
    unified, kills_at_bytes = gpus is not None and gpus.integrated, ray_kills_at_bytes(memory.total)
    return NodeFacts(
        tuple(problems),
        version,
        found.sizes,
        memory.total,
        memory.available,
        unified,
        kills_at_bytes,
        _loaded_bytes(spec, found),
        has_daemon,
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


def _ask(python: Interpreter, code: str, *arguments: str) -> str | None:
    """The last line that the engine's interpreter prints. None if the code fails."""
    done = python.run(["-c", code, *arguments])
    return None if done.returncode else done.stdout.strip().rpartition("\n")[2]


def _local_problems(spec: LaunchSpec, own_ports: Collection[int]) -> Iterator[str]:
    if spec.node_rank == 0:
        listen = spec.gateway or spec.listen
        try:
            network.try_bind(Address(listen.host, 0) if listen.port in own_ports else listen)
        except OSError as error:
            yield f"listen: cannot serve on {listen}: {error.strerror}"
        if spec.gateway and not importlib.util.find_spec("aiohttp"):
            yield "gateway: Ray's Python has no aiohttp; install ray[default] there, or set gateway.enabled: false"
    try:
        open_log(Path(spec.log_path)).close()
    except OSError as error:
        yield f"state_dir: cannot write {spec.log_path}: {error.strerror}"


def _require_cached(python: Interpreter, spec: LaunchSpec) -> None:
    if not loads_its_own_way(spec.engine_args) and (cache := _ask(python, _ASK_HUB, spec.model)):
        raise LaunchError(f"HF_HUB_OFFLINE is set, and {spec.model} is not in {cache}")


def _survey(python: Interpreter | None, spec: LaunchSpec) -> weights.Weights:
    """Of the model's folder as the engine will see it."""
    own_loading, found = loads_its_own_way(spec.engine_args), weights.Weights()
    if not spec.container:
        found = weights.survey(Path(spec.model), own_loading)
    elif python and (said := _ask(python, inspect.getsource(weights), python.path_of(spec.model), str(own_loading))):
        found = weights.Weights(*json.loads(said))
    if found.problem:
        raise LaunchError(found.problem + (" (as the container sees it)" if spec.container else ""))
    return found


def _loaded_bytes(spec: LaunchSpec, found: weights.Weights) -> int | None:
    """Both engines load float32 as half of that on a GPU."""
    if any(flag.startswith(_RESIZING_FLAGS) for flag in flags_in(spec.engine_args)):
        return None
    return found.loaded_bytes >> (spec.device != "cpu" and found.float32) or None
