"""What the gateway is told, and what it shows."""

from dataclasses import dataclass, field
from enum import StrEnum

from tidegate.workers.spec import Address

FIRST_TOKEN_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
RESUMED_KINDS = SENT_AGAIN, CONTINUED = ("sent_again", "continued")
FAILED_KINDS = TIMED_OUT, FULL, STOPPING, NOT_RESUMABLE, FATAL, BROKEN = (
    "timed_out",
    "full",
    "stopping",
    "not_resumable",
    "fatal",
    "broken",
)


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


@dataclass(frozen=True)
class Upstream:
    """The latest generation of the engine."""

    generation: int
    address: Address
    health_path: str
    model: str  # a stream goes on only where this is the same


@dataclass(frozen=True)
class Death:
    generation: int
    reason: str


@dataclass(frozen=True)
class Directions:
    """Each replaces the last one whole, so any of them may be lost."""

    name: str  # the deployment's
    gate: Gate
    listen: Address | None = None
    bounds: Bounds = field(default_factory=Bounds)
    upstream: Upstream | None = None
    deaths: tuple[Death, ...] = ()  # the latest


@dataclass(frozen=True)
class GatewayView:
    pid: int = 0  # 0 if it does not answer
    listen: Address | None = None
    problem: str = ""
    running: int = 0  # in the latest generation
    held: int = 0
    kept_bytes: int = 0
    # These count from the start of its process.
    requests_total: int = 0
    held_total: int = 0
    resumed_total: dict[str, int] = field(default_factory=dict)
    failed_total: dict[str, int] = field(default_factory=dict)
    first_tokens: tuple[int, ...] = ()  # by bucket, and one for all that is slower
    first_tokens_s: float = 0
