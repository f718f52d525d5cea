"""What the gateway is told, and what it shows."""

import bisect
import hashlib
import operator
from dataclasses import astuple, dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from tidegate.workers.spec import Address

FIRST_TOKEN_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
GAP_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
ENGINE_ERROR_KINDS = REJECTED, SERVER_ERROR, ERROR_EVENT = ("4xx", "5xx", "event")
RESUMED_KINDS = SENT_AGAIN, CONTINUED = ("sent_again", "continued")
FAILED_KINDS = TIMED_OUT, FULL, STOPPING, NOT_RESUMABLE, FATAL, BROKEN, MODEL_FAILED = (
    "timed_out",
    "full",
    "stopping",
    "not_resumable",
    "fatal",
    "broken",
    "model_failed",
)


def digest_of(key: str) -> str:
    """Keys are compared by their digests, so the time that a comparison takes tells nothing of a key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


class Gate(StrEnum):
    OPEN = "open"
    HOLDING = "holding"  # new requests wait
    CLOSING = "closing"  # new requests are refused
    CLOSED = "closed"  # the gateway ends


@dataclass(frozen=True)
class Bounds:
    hold_s: float = 1800
    max_body_bytes: int = 128 << 20
    max_held_requests: int = 1024
    max_held_bytes: int = 256 << 20


class LaunchId(NamedTuple):
    replica: int
    generation: int


@dataclass(frozen=True)
class Upstream:
    """The latest generation of one replica."""

    generation: int
    address: Address
    health_path: str
    model: str  # a stream goes on only where this is the same
    replica: int = 0
    revision: str = ""  # the same for replicas that were launched alike
    key: str | None = field(default=None, repr=False)  # of its launch; the first replica's is in `EngineKeys`

    @property
    def launch(self) -> LaunchId:
        return LaunchId(self.replica, self.generation)


@dataclass(frozen=True)
class Load:
    """What a replica's schedulers have last reported."""

    replica: int
    queued_requests: int = 0
    cache_usage: float = 0  # the share of its KV cache that running requests hold


@dataclass(frozen=True)
class Death:
    generation: int
    reason: str
    counts: bool = True  # a request can have caused it
    unnoticed_s: float = 0  # for how long the engine may have been stuck by then
    replica: int = 0
    is_unexplained: bool = False  # a process has ended with no error, as when someone kills it

    @property
    def launch(self) -> LaunchId:
        return LaunchId(self.replica, self.generation)


@dataclass(frozen=True, repr=False)
class EngineKeys:
    api_keys: tuple[str, ...] = ()  # the operator's, which clients may use
    admin_keys: tuple[str, ...] = ()  # these are passed on as they are, and the engine decides where they hold
    gateway_key: str | None = None  # the engine gets this one in place of a client's


@dataclass(frozen=True)
class Listed:
    """One model under `models`."""

    name: str
    replicas: tuple[int, ...] = ()
    aliases: tuple[str, ...] = ()
    engine_names: tuple[str, ...] = ()  # those that its engine is launched with; any other becomes the first
    is_idle: bool = False  # it boots when a request waits for it
    failure: str = ""  # why it will not serve
    is_removed: bool = False  # it only finishes its requests


@dataclass(frozen=True)
class Directions:
    """Each replaces the last one whole, so any of them may be lost."""

    gate: Gate
    listen: Address | None = None
    bounds: Bounds = field(default_factory=Bounds)
    upstreams: tuple[Upstream, ...] = ()
    deaths: tuple[Death, ...] = ()  # the latest of each replica
    config_id: str = ""  # it changes with each apply
    key_digests: tuple[str, ...] | None = None  # of the named keys, if the config has a file of them
    certificate: str | None = field(default=None, repr=False)  # with its key, as PEM, if the config has TLS
    unread: tuple[str, ...] = ()  # those of the last two that are empty only since their files cannot be read
    failure: str = ""  # for which the deployment ends, if it does
    engine_keys: EngineKeys | None = None  # once they are known; without `models`, the first worker adds them
    key_names: dict[str, str] = field(default_factory=dict)  # by digest
    request_log: str | None = None  # a path on the gateway's node
    away: tuple[int, ...] = ()  # the replicas that get no new request, though the gate is open
    loads: tuple[Load, ...] = ()  # only where there is a choice
    models: tuple[Listed, ...] = ()  # with none, every request is for the one model, whatever it names
    is_deputy: bool = False  # it runs beside a further replica, which has a key even if clients need none

    def completed_by(self, last: "Directions | None") -> "Directions":
        """Takes from the last directions what a new controller or worker does not know."""
        if last is None:
            return self
        kept = {name: getattr(last, name) or getattr(self, name) for name in self.unread}
        return replace(self, engine_keys=self.engine_keys or last.engine_keys, **kept)


@dataclass(frozen=True)
class Latencies:
    """What the streams of the last minute have felt. None stands for a figure that none of them has."""

    first_token_median_s: float | None = None
    first_token_p95_s: float | None = None
    mean_gap_s: float | None = None
    longest_gap_s: float | None = None


@dataclass(frozen=True)
class KeyCounts:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens + self.output_tokens

    def since(self, earlier: "KeyCounts") -> "KeyCounts":
        return KeyCounts(*map(operator.sub, astuple(self), astuple(earlier)))


@dataclass(frozen=True)
class KeyView:
    name: str
    open_requests: int
    total: KeyCounts
    recent: KeyCounts  # of the last minute


@dataclass(frozen=True)
class ReplicaView:
    replica: int
    running: int
    requests_total: int  # of its latest generation


@dataclass(frozen=True)
class ModelView:
    name: str
    open_requests: int = 0  # running or held
    held: int = 0
    requests_total: int = 0


@dataclass(frozen=True)
class GatewayView:
    pid: int = 0  # 0 if it does not answer
    listen: Address | None = None
    problem: str = ""
    running: int = 0  # in the replicas' latest generations
    held: int = 0
    kept_bytes: int = 0
    latencies: Latencies = field(default_factory=Latencies)
    keys: tuple[KeyView, ...] = ()
    replicas: tuple[ReplicaView, ...] = ()
    models: tuple[ModelView, ...] = ()
    # These count from the start of its process.
    requests_total: int = 0
    held_total: int = 0
    resumed_total: dict[str, int] = field(default_factory=dict)
    failed_total: dict[str, int] = field(default_factory=dict)
    first_tokens: tuple[int, ...] = ()  # by bucket, and one for all that is slower
    first_tokens_s: float = 0
    gaps: tuple[int, ...] = ()  # in the same form
    gaps_s: float = 0
    engine_errors_total: dict[str, int] = field(default_factory=dict)

    def of_replica(self, replica: int) -> ReplicaView:
        """The replicas are in the order of their numbers."""
        index = bisect.bisect_left(self.replicas, replica, key=operator.attrgetter("replica"))
        is_there = index < len(self.replicas) and self.replicas[index].replica == replica
        return self.replicas[index] if is_there else ReplicaView(replica, 0, 0)

    def of_model(self, name: str) -> ModelView:
        return next((model for model in self.models if model.name == name), ModelView(name))
