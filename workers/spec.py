"""What the controller asks of a worker, and what it gets to see."""

import enum
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from tidegate.adapters.memory.recorder import Step
from tidegate.adapters.protocol.keeping import Keep
from tidegate.adapters.protocol.levers import Levers
from tidegate.adapters.protocol.messages import Activity, Failure, Question, Sample
from tidegate.adapters.protocol.weights import KeepWeights

DRAIN_S = 30  # how long running requests get to finish, unless the config says otherwise
DRAIN_KEY = "drain_s"  # under which the agents remember it, for a stop with no controller
ADMIN_TOKEN_VARIABLE = "TIDEGATE_ADMIN_TOKEN"


def memo_key(replica: int, key: str) -> str:
    """Return the key under which an agent remembers something of one replica."""
    return f"{replica}.{key}" if replica else key


def replica_of_memo(key: str) -> int:
    return int(key.rpartition(".")[0] or 0)


class LaunchError(Exception):
    """The engine cannot be set up or started here. The message says what to do about it."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def reachable(self, host: str = "127.0.0.1") -> "Address":
        """Return where a client finds a server that listens here."""
        return Address(host, self.port) if self.host in ("0.0.0.0", "::") else self


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    dcp: int = 1
    nodes: int = 1
    pp: int = 1
    dp: int = 1
    dp_within_tp: bool = False  # SGLang's attention DP

    @property
    def world_size(self) -> int:
        """Count all ranks. DCP and attention DP split the TP group, and add none."""
        return math.prod(self.grid)

    @property
    def grid(self) -> tuple[int, int, int]:
        """Count the data-parallel groups, the stages of each, and a stage's ranks. Ranks are numbered in that order."""
        return 1 if self.dp_within_tp else self.dp, self.pp, self.tp

    @property
    def leading_nodes(self) -> list[int]:
        """Return the node of each data-parallel group's first rank, where its scheduler takes the knobs."""
        return [self.node_rank_of(rank) for rank in range(0, self.world_size, self.pp * self.tp)]

    @property
    def attention_tp(self) -> int:
        return max(1, self.tp // self.dp) if self.dp_within_tp else self.tp

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    def objections_to_reuse(self) -> Iterator[str]:
        """Yield why a later generation may not take over this layout's KV cache, from memory or from disk."""
        for key, size in {"dcp": self.dcp, "pp": self.pp, "dp": self.dp}.items():
            if size > 1:
                yield f"it has not been shown to give the right answers with parallel.{key}, only with tp"

    def ranks_of(self, node_rank: int) -> range:
        return range(node_rank * self.ranks_per_node, (node_rank + 1) * self.ranks_per_node)

    def node_rank_of(self, rank: int) -> int:
        return rank // self.ranks_per_node


@dataclass(frozen=True)
class AdapterSource:
    """A user's adapter. It travels as text, so that only the controller's machine needs the file."""

    name: str
    module: str
    source: bytes


@dataclass(frozen=True)
class ContainerSpec:
    image: str
    runtime: str | None = None  # docker or podman; None takes the one that the node has
    args: tuple[str, ...] = ()  # for its `run`
    setup: tuple[str, ...] = ()  # shell commands that run before the engine in each new container


@dataclass(frozen=True)
class DiskSpec:
    """`prefix_cache.disk`."""

    path: str
    size_bytes: int  # on each host
    fingerprint: str = ""  # the preflight fills it in

    @property
    def root(self) -> str:
        """Return the folder that has a folder for each fingerprint and rank."""
        return str(PurePosixPath(self.path, "tidegate-prefixes", "launches"))


@dataclass(frozen=True)
class Image:
    id: str  # comparable only on one node, since it depends on the storage driver
    architecture: str
    layers: tuple[str, ...]


VARIABLES_PART = "a variable of the engine"


@dataclass(frozen=True)
class Origin:
    """What a node would load its weights from, beside the launch's own settings."""

    parts: dict[str, str] = field(default_factory=dict)  # a digest of each, by its name in an event
    doubts: tuple[str, ...] = ()  # why a part cannot be known
    hub_written_ns: int = 0  # when the hub's cache last got weights or a config of these models
    named_files: str = ""  # a digest of the other files in the flags, such as a chat template

    def change_since(self, before: "Origin", read_at_ns: int) -> str:
        """Say what may differ from the files that were read at that time. Return nothing if they are the same."""
        if doubts := self.doubts or before.doubts:
            return doubts[0]
        if changed := [name for name in self.parts | before.parts if self.parts.get(name) != before.parts.get(name)]:
            return f"{changed[0]} has changed"
        return "a file in the hub's cache has changed" if self.hub_written_ns > read_at_ns else ""


@dataclass(frozen=True)
class Ports:
    """Those of one launch, on its first node."""

    listen: int
    rendezvous: int


@dataclass(frozen=True)
class LaunchSpec:
    engine: str
    model: str
    served_name: str
    device: str
    layout: Layout
    node_rank: int
    node_addresses: tuple[str, ...]  # by node rank
    rendezvous_port: int  # on the first node
    listen: Address  # the engine's own
    python: str | None
    engine_args: tuple[str, ...]
    env: dict[str, str]
    adapters: tuple[AdapterSource, ...]
    limit_bytes: int | None
    levers: Levers  # if the build has every hook
    max_chunk_tokens: int | None  # None leaves it to the engine
    context_tokens: int | None
    boot_timeout_s: float
    log_path: str
    folder: str  # the config file's; the engine runs there on nodes that have it
    generation: int = 1
    max_requests: int | None = None  # in place of the engine's default
    stall_timeout_s: float = 120
    floor_bytes: int = 0
    fraction: float | None = None  # `memory.fraction`
    needs_key: bool = False  # the gateway has keys of its own, so the engine must not be open
    container: ContainerSpec | None = None
    gateway: Address | None = None
    drain_s: float = DRAIN_S
    checks_answers: bool = True
    follows_wrong_answers: bool = False  # the last generation was ended for them
    disk: DiskSpec | None = None
    is_cold: bool = False  # the operator has asked to keep nothing
    replica: int = 0  # the first one's node has the gateway
    # The preflight fills these in.
    keep: Keep = field(default_factory=Keep)
    weights: KeepWeights = field(default_factory=KeepWeights)
    engine_version: str | None = None
    origin: Origin | None = None
    compiler_env: dict[str, str] = field(default_factory=dict)  # the node's and the operator's variables win
    # The worker's actor fills these in.
    visible_devices: dict[str, str] = field(default_factory=dict)  # the variables by which Ray has given it GPUs
    ray_kills_at_bytes: int | None = None

    @property
    def ports(self) -> Ports:
        return Ports(self.listen.port, self.rendezvous_port)

    def with_ports(self, ports: Ports) -> "LaunchSpec":
        return replace(self, listen=Address(self.listen.host, ports.listen), rendezvous_port=ports.rendezvous)

    def change_in_files(self, origin: Origin | None, read_at_ns: int) -> str:
        """Say how a node's files differ now from those that this launch has read at that time, or nothing."""
        if self.origin is None or origin is None:
            return "the preflight has not found where its files come from"
        if change := origin.change_since(self.origin, read_at_ns):
            return change
        return "" if origin.named_files == self.origin.named_files else "a file that engine_args names has changed"

    def node_env(self) -> dict[str, str]:
        """Return this process's variables, with the GPUs that are this worker's."""
        return {**os.environ, **self.visible_devices}

    @property
    def step_timeout_s(self) -> int:
        """Return the engine's own deadline on a step. Ours comes first, and lets a step compile as long as a boot."""
        return round(self.boot_timeout_s + self.stall_timeout_s) + 60

    @property
    def setup(self) -> tuple[str, ...]:
        return self.container.setup if self.container else ()

    @property
    def ranks(self) -> range:
        return self.layout.ranks_of(self.node_rank)

    @property
    def host_ranks(self) -> tuple[int, ...]:
        """Return the ranks of all workers that share this one's address."""
        nodes = (node for node, address in enumerate(self.node_addresses) if address == self.node_address)
        return tuple(rank for node in nodes for rank in self.layout.ranks_of(node))

    @property
    def node_address(self) -> str:
        return self.node_addresses[self.node_rank]


@dataclass(frozen=True)
class Trouble:
    time: float
    failure: Failure


@dataclass(frozen=True)
class Footprint:
    """What a worker's part of a generation holds beside its KV cache, its steps and the weights that it shares."""

    host_bytes: int  # of all its processes
    device_bytes: int = 0  # both on a GPU, for the rank that holds the most: in its allocator, and past that
    driver_bytes: int | None = 0
    shares_weights: bool = False
    fixed_cache_bytes: int = 0  # what a rank's cache takes however small it is, and so a standby's scratch too


class Stage(enum.IntEnum):
    """How far a standby has come."""

    IMPORTING = enum.auto()
    IMPORTED = enum.auto()
    BOOTING = enum.auto()
    BOOTED = enum.auto()  # on its scratch cache
    PARKED = enum.auto()


@dataclass(frozen=True)
class StandbyView:
    stage: Stage = Stage.IMPORTING
    failure: str = ""
    footprint: Footprint | None = None  # once it is parked
    out_of_memory: bool = False  # as the cause of the failure
    has_new_config: bool = False  # it was started for an `apply`


@dataclass(frozen=True)
class GpuReading:
    """What NVML says of a rank's GPU. A figure that it does not give is None."""

    clock_mhz: int | None
    max_clock_mhz: int | None
    load_percent: int | None
    throttled_by: tuple[str, ...] = ()
    process_bytes: int | None = None  # all that the rank's process holds there


@dataclass(frozen=True)
class WorkerView:
    questions: dict[int, Question]  # not answered yet, by rank
    samples: dict[int, tuple[Sample, float]]  # the latest, with its age in seconds
    troubles: tuple[Trouble, ...]
    serving: bool  # the endpoint answers; only ever true of the first worker
    generation: int = 1
    steps: dict[int, tuple[Step, ...]] = field(default_factory=dict)  # the last ones that each rank began
    oom_killed: bool = False  # whether the kernel has lately killed a process in the engine's cgroups
    log_path: str = ""
    starved_bytes: int | None = None  # the least that its host had available lately, if that was far under the floor
    compiling: tuple[int, ...] = ()  # ranks
    stuck_s: dict[str, float] = field(default_factory=dict)  # for each other process: silent, or on one piece of work
    activities: tuple[tuple[Activity, float], ...] = ()  # of its schedulers, each with its age in seconds
    host_bytes: int | None = None  # what the engine's processes hold of the host's memory
    gpus: dict[int, GpuReading] = field(default_factory=dict)  # by rank
    ignored_aborts_s: float = 0  # the longest that a request whose client had left went on after it was aborted
    standby: StandbyView | None = None
    imports_bytes: int | None = None  # `host_bytes` when the ranks had done their imports
    host_available_bytes: int = 0
    footprint: Footprint | None = None  # as it was at the end of the boot


@dataclass(frozen=True)
class LogPage:
    """Some lines of a worker's log."""

    log_id: str  # a worker that is made anew has another
    end: int  # how many lines that log had up to the end of this page
    lines: tuple[str, ...]
    missed_lines: int = 0  # before these: they were no longer kept when the reader asked

    @property
    def position(self) -> str:
        return f"{self.log_id}:{self.end}"

    def lines_read(self, positions: Sequence[str]) -> int | None:
        """Return how far a reader with those positions has come in this log."""
        count = dict(position.partition(":")[::2] for position in positions).get(self.log_id, "")
        return int(count) if count.isdecimal() and len(count) < 20 else None


@dataclass(frozen=True)
class NodeRecord:
    """A worker's part of a post-mortem."""

    facts: dict[str, object]
    log: LogPage  # its end
    shareable_log: tuple[str, ...]  # the same, without all that may be a client's


@dataclass(frozen=True)
class EngineHandle:
    """Enough to find an engine's processes again when its agent is gone."""

    host: str  # changes with a reboot or a new container
    session: int
    started_ticks: int
    removal: tuple[str, ...] = ()  # the command that removes its container
    scratch: str = ""  # its temporary folder


@dataclass(frozen=True)
class Succession:
    """What a worker says once its standby has become the engine."""

    handle: EngineHandle
    listen: Address
    key: str | None = field(repr=False)
    pids: dict[int, int]  # by rank
    ending_s: float  # until the last generation's ranks were gone


@dataclass(frozen=True)
class AgentHandle:
    id: str
    pid: int
    beacon: Address  # on its node's address in the cluster; it answers with the id
