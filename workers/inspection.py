"""A node's part of the preflight: all that would make this launch fail here, found before any weights load."""

import hashlib
import importlib.util
import os
import re
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tidegate.adapters.memory.host import kib_table
from tidegate.adapters.protocol.keeping import CacheLabel
from tidegate.adapters.protocol.levers import Lever
from tidegate.workers.engines import ENGINES, compile_jobs, disk_folder, environments, looking
from tidegate.workers.engines.flags import flags_in, loads_its_own_way
from tidegate.workers.engines.inside import weights
from tidegate.workers.engines.inside.look import Answer
from tidegate.workers.node import devices, interfaces, nccl, network
from tidegate.workers.runtimes.process import open_log
from tidegate.workers.spec import VARIABLES_PART, Address, Image, LaunchError, LaunchSpec, Origin

CONNECT_TIMEOUT_S = 5
_RESIZING_FLAGS = ("--quantization", "-q", "--dtype", "--cpu-offload", "--offload", "--hf-overrides", "--json-model")
_SAYS_NOTHING_OF_RESULTS = re.compile(r"\w*(_KEY|_TOKEN|_HOST_IP|_PORT|_LOGGING_\w+)")
_POOLS_REMEDY = (
    "its NVIDIA driver keeps the memory that the GPU frees, so a smaller cache or an ended engine would give none "
    "back. Put `options nvidia NVreg_EnableSystemMemoryPools=0` into /etc/modprobe.d/nvidia-pools.conf, run "
    "`sudo update-initramfs -u`, and reboot. With `memory.mode: observe`, the engine runs there as it would alone"
)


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
    has_weights: bool = False  # whether the agent holds those of all its ranks
    reason_to_reload: str = ""  # if they are not those of this launch
    notes: tuple[str, ...] = ()
    image: Image | None = None
    origin: Origin | None = None
    compilers: compile_jobs.Resources | None = None
    cma_bytes: int = 0  # of the host's memory, which an integrated GPU cannot use
    variables: str = ""  # a digest of those that may bear on what the engine computes
    disk_problem: str = ""
    cache_labels: tuple[CacheLabel | None, ...] = ()  # for each of its ranks, if the agent holds prefixes

    def fill_in(self, spec: LaunchSpec) -> LaunchSpec:
        """Return the spec with what a launch needs of these facts."""
        compiler_env = self.compilers.bounds(spec.floor_bytes) if self.compilers else {}
        return replace(spec, engine_version=self.engine_version, origin=self.origin, compiler_env=compiler_env)


def inspect_node(
    spec: LaunchSpec, env: Mapping[str, str], own_ports: Collection[int] = (), root: Path = Path("/")
) -> NodeFacts:
    """`own_ports` are those that this deployment has, and will give up if it must. `root` has /proc and /sys."""
    problems = []
    answer = Answer()
    image = None
    try:
        python = environments.for_launch(ENGINES[spec.engine], spec, env)
        image, answer = python.image, looking.ask(python, spec)
        if spec.container and not answer.has_engine:
            problems.append(f"python: {python} has no {spec.engine} installed")
        if spec.container and spec.device == "cuda" and answer.gpus is None:
            answer.gpus = [0, False]
    except LaunchError as error:
        problems.append(str(error))
        if not spec.container and Path(spec.model).is_absolute():
            answer.survey = list(weights.survey(Path(spec.model), loads_its_own_way(spec.engine_args)))
    survey = weights.Weights(*answer.survey)
    if survey.problem:
        problems.append(f"model: {survey.problem}" + (" (as the container sees it)" if spec.container else ""))
    gpus = devices.Gpus(answer.gpus[0], bool(answer.gpus[1])) if answer.gpus else None
    if gpus is not None and not gpus.count:
        suspect = "the NVIDIA Container Toolkit" if spec.container else "CUDA_VISIBLE_DEVICES"
        problems.append(f"Ray lists a GPU here, and CUDA finds none; check the driver and {suspect}")
    unified = gpus is not None and gpus.integrated
    if unified and Lever.CAP in spec.levers and devices.pools_freed_memory(root):
        problems.append(_POOLS_REMEDY)
    fabric = nccl.Verdict()
    if spec.device == "cuda" and len(set(spec.node_addresses)) > 1:
        fabric = nccl.judge(answer.settings or env, interfaces.rdma_ports(root / "sys/class"))
    meminfo = kib_table(root / "proc/meminfo")
    cma_bytes = meminfo.get("CmaFree", 0) if unified else 0
    for_compilers_bytes = _available_to_compilers(spec, answer, meminfo["MemAvailable"] - cma_bytes, unified)
    return NodeFacts(
        problems=(*problems, *fabric.problems, *_local_problems(spec, own_ports)),
        engine_version=answer.version,
        model_files=survey.sizes,
        total_bytes=meminfo["MemTotal"],
        available_bytes=meminfo["MemAvailable"],
        unified=unified,
        ray_kills_at_bytes=spec.ray_kills_at_bytes,
        weights_bytes=_loaded_bytes(spec, survey),
        notes=fabric.notes,
        image=image,
        origin=_origin(answer, image, env) if answer.has_engine else None,
        compilers=compile_jobs.Resources(for_compilers_bytes, len(os.sched_getaffinity(0)), answer.settings),
        cma_bytes=cma_bytes,
        variables=variables_digest(spec, env),
        disk_problem=disk_folder.problem(spec),
    )


def variables_digest(spec: LaunchSpec, env: Mapping[str, str]) -> str:
    """`env` is the engine's, of which much differs from one `serve` to the next."""
    names = (name for name in env if name in spec.env or name.startswith(f"{spec.engine.upper()}_"))
    variables = sorted((name, env[name]) for name in names if not _SAYS_NOTHING_OF_RESULTS.fullmatch(name))
    return hashlib.sha256(repr(variables).encode()).hexdigest()


def unreachable(addresses: Sequence[Address]) -> dict[str, str]:
    """Try to connect to each address, and return why that failed, by host."""

    def fault(address: Address) -> str | None:
        try:
            socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_S).close()
        except OSError as error:
            return f"{address}: {error.strerror or error}"
        return None

    with ThreadPoolExecutor(64) as pool:
        return {address.host: why for address, why in zip(addresses, pool.map(fault, addresses), strict=True) if why}


def _local_problems(spec: LaunchSpec, own_ports: Collection[int]) -> Iterator[str]:
    if spec.node_rank == 0:
        gateway = None if spec.replica else spec.gateway
        listen = gateway or spec.listen
        try:
            network.try_bind(Address(listen.host, 0) if listen.port in own_ports else listen)
        except OSError as error:
            yield f"listen: cannot serve on {listen}: {error.strerror}"
        if gateway and not importlib.util.find_spec("aiohttp"):
            yield "gateway: Ray's Python has no aiohttp; install ray[default] there, or set gateway.enabled: false"
    try:
        open_log(Path(spec.log_path)).close()
    except OSError as error:
        yield f"state_dir: cannot write {spec.log_path}: {error.strerror}"


def _origin(answer: Answer, image: Image | None, env: Mapping[str, str]) -> Origin:
    """`env` also has the node's variables, and those of an `--env-file`."""
    variables = hashlib.sha256(repr(sorted(env.items())).encode()).hexdigest()
    parts = {"the image": image.id if image else "", VARIABLES_PART: variables, **answer.origin}
    return Origin(parts, tuple(answer.doubts), answer.hub_written_ns, answer.named_files)


def _available_to_compilers(spec: LaunchSpec, answer: Answer, available_bytes: int, unified: bool) -> int:
    """Kernels are compiled after the weights have loaded. Weights of unknown size may take all of a unified memory."""
    if unified or spec.device == "cpu":
        if not answer.files_bytes:
            return 0
        ranks_here = len(spec.ranks) * spec.node_addresses.count(spec.node_address)
        available_bytes -= answer.files_bytes * ranks_here // (spec.layout.tp * spec.layout.pp)
    return min(available_bytes, answer.cgroup_available_bytes or available_bytes)


def _loaded_bytes(spec: LaunchSpec, survey: weights.Weights) -> int | None:
    """Return the size of the loaded weights, if it is known. On a GPU, both engines load float32 as half of that."""
    if any(flag.startswith(_RESIZING_FLAGS) for flag in flags_in(spec.engine_args)):
        return None
    is_halved = spec.device != "cpu" and survey.float32
    loaded_bytes = survey.loaded_bytes // 2 if is_halved else survey.loaded_bytes
    return loaded_bytes or None
