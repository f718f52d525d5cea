"""What ranks and the controller say to each other, one JSON line a message.

At each barrier of a boot, every rank asks a `Question` and blocks; the controller answers all of them at once:

    Hello -> Capabilities,  Loading -> Caps,  Loaded -> Allowance,  Probing -> NextStep ... Proceed,
    Offer -> Agreement,  Probing -> NextStep ... Proceed (only if the rank rehearses),  Confirmation -> Go

In a launch with no budget, only Hello, Loading and Confirmation are left. After that a rank only sends `Sample`s and
what it has `Learned`. A full standby asks twice more:  Parked -> TakeOver,  Barrier -> Proceed.
A `Barrier` or a `Failure` may come at any time.
The values that the messages carry are in `domain`. No message is stored as it is.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import ClassVar

from tidegate.adapters.domain.cache import Addresses, CacheState, EngineFigures, FractionRule, KvCost
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.domain.steps import Gap, Measurement, Probed, ProbeShape, Reach, Split
from tidegate.adapters.protocol.activity import Prefill, Symptoms, TokenCounts
from tidegate.adapters.protocol.keeping import CacheLabel, KeptState, StandbyPlan
from tidegate.adapters.protocol.levers import MANAGING, Lever, Levers
from tidegate.adapters.protocol.weights import WeightsState
from tidegate.adapters.protocol.wire import restore


class Message:
    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


def encode(message: Message) -> bytes:
    assert dataclasses.is_dataclass(message)
    return json.dumps([type(message).__name__, dataclasses.asdict(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    return restore(Message.kinds[kind], fields)


class Question(Message):
    """A message whose sender waits for the controller's answer."""


@dataclass(frozen=True)
class AppliedAdapter:
    name: str
    target: str
    digest: str


@dataclass(frozen=True)
class Lack:
    lever: Lever
    reason: str


@dataclass(frozen=True)
class Hello(Question):
    """The adapter stack is loaded; no weights are yet."""

    rank: int
    pid: int
    engine_version: str
    adapters: tuple[AppliedAdapter, ...]  # those that fit
    lacks: tuple[Lack, ...] = ()


@dataclass(frozen=True)
class Capabilities(Message):
    """What Tidegate does in this launch."""

    mode: str = "manage"
    levers: Levers = MANAGING
    budgets: bool = True  # whether the ranks make offers
    off: tuple[Lack, ...] = ()  # what the operator's mode has, and this launch has not
    floor_bytes: int = 0
    fraction: float | None = None
    # The rest is for a launch without a budget.
    share: float = 1  # of what its pool has above the floor: the part from which a rank's engine sizes its cache
    kv_tokens: int | None = None
    kv_bytes: int | None = None
    logits_bytes: int | None = None
    standby: StandbyPlan | None = None  # if it boots while another generation serves

    @property
    def idle_adapters(self) -> set[str]:
        idle = {str(lever) for lever in (Lever.PROBE, Lever.CEILING, Lever.RESIZE) if lever not in self.levers}
        return idle if self.budgets else {*idle, "kv"}


@dataclass(frozen=True)
class Proceed(Message):
    pass


@dataclass(frozen=True)
class Barrier(Question):
    """Ranks that share a pool must all be here before one of them measures it."""


@dataclass(frozen=True)
class Loading(Question):
    """The device is set up, and the weights are next."""

    reading: Reading


@dataclass(frozen=True)
class Caps(Message):
    floor_bytes: int
    cap_bytes: tuple[int | None, ...]  # by rank: where its allocator is to raise an error


@dataclass(frozen=True)
class Loaded(Question):
    """The weights are in."""

    reading: Reading
    chunk_tokens: int  # the largest step that the engine was launched for
    device: str = ""  # its model, and the options of its allocator
    held_bytes: int = 0  # of a kept cache that the rank is yet to map


@dataclass(frozen=True)
class Probing(Question):
    reading: Reading
    reach: Reach
    measured: tuple[Measurement, ...]


@dataclass(frozen=True)
class NextStep(Message):
    shape: ProbeShape


@dataclass(frozen=True)
class Allowance(Message):
    """Roughly what the tightest rank can spend, for the pools that an engine sizes in proportion to its KV cache."""

    cache_bytes: int
    logits_budget_bytes: int | None  # None leaves it to the engine
    cap_bytes: tuple[int | None, ...]  # by rank
    stored: Probed | None = None  # the profile of an earlier boot, which then needs only a check


@dataclass(frozen=True)
class Offer(Question):
    """A rank's own memory after clean-up, and what a KV cache and a step would cost it."""

    reading: Reading
    weights_bytes: int
    kv: KvCost
    model_context_tokens: int
    probed: Probed | None = None
    engine: EngineFigures = dataclasses.field(default_factory=EngineFigures)
    provisional: bool = False  # the engine will warm up under this ceiling, and the rank will offer again
    warmed_up: bool = False
    fraction_rule: FractionRule | None = None  # None in a report from before version 3
    held_bytes: int = 0  # as in `Loaded`


@dataclass(frozen=True)
class Agreement(Message):
    kv_tokens: int | None  # None leaves it to the engine
    transient_bytes: int
    chunk_tokens: int | None = None  # the largest step to warm up and to capture
    state_slots: int = 0
    most_kv_tokens: int = 0  # to reserve addresses for, where the cache can be resized


@dataclass(frozen=True)
class Holding:
    """What a rank has reserved beside its KV cache."""

    own_bytes: int = 0
    shared_bytes: int = 0  # weights that another generation can map too
    fixed_bytes: int = 0  # what its cache takes however small it is


@dataclass(frozen=True)
class Confirmation(Question):
    """What the engine really set up, and the memory after graph capture and warm-up."""

    reading: Reading
    kv_tokens: int
    context_tokens: int
    max_chunk_tokens: int
    chunk_alignment_tokens: int
    expandable: bool = False
    addresses: Addresses | None = None
    why_fixed: str = ""  # if the capabilities have that lever, and this kind of cache cannot be resized
    held_bytes: int = 0  # as in `Loaded`
    unmapped_bytes: int = 0  # what its cache will take once it has adopted that
    label: CacheLabel | None = None  # of a cache that can be resized
    holding: Holding = Holding()


@dataclass(frozen=True)
class ChunkLimit:
    chunk_tokens: int
    prefix_tokens: int  # the longest on which it fits


@dataclass(frozen=True)
class Sleep:
    moves_weights: bool  # to the host, if they are kept in a GPU's own memory


@dataclass(frozen=True)
class Knobs(Message):
    """The live settings. Ranks take them as a whole, and only in rising order of version."""

    version: int
    chunk_tokens: int
    empty_cache_tokens: int
    empty_cache_slack_bytes: int
    logits_budget_bytes: int
    floor_bytes: int
    limits: tuple[ChunkLimit, ...] = ()  # from the largest chunk down
    hold: bool = False  # a prefix past all limits waits; without this it gets the smallest chunk
    logprobs_limits: tuple[ChunkLimit, ...] = ()  # in place of `limits`, for a step with prompt logprobs
    lone_limits: tuple[ChunkLimit, ...] = ()  # the same for a step of one request
    gap: Gap | None = None
    kv_tokens: int = 0  # 0 where the cache cannot be resized
    split: Split | None = None
    reserve_bytes: int = 0  # what the limits allow a step to take
    workspace_bytes: int = 0  # the part of that which is to be one block; 0 if the rule has lowered the reserve
    max_pause_s: float = 0  # 0 is auto
    prefill_share: float = 1
    chunk_sizes: tuple[int, ...] = ()  # that a chunk may be cut down to, from the largest down
    parks: bool = False  # a standby is to give up its scratch cache, and to wait for its `TakeOver`
    sleep: Sleep | None = None  # the engine takes these knobs once it is idle, and then waits for its `WakeUp`


@dataclass(frozen=True)
class Claim:
    """A rank's part of its pool."""

    ceiling_bytes: int  # the most that it may reserve
    sharers: int = 1
    cap_bytes: int | None = None  # where its allocator is to raise an error


@dataclass(frozen=True)
class Go(Message):
    knobs: Knobs
    context_tokens: int
    claims: tuple[Claim, ...]  # by rank
    probed: Probed | None = None  # the profile of all ranks
    levers: Levers = MANAGING  # for a scheduler that has a process of its own
    kv_tokens: int = 0  # the full size of a cache that can be resized
    is_standby: bool = False


@dataclass(frozen=True)
class Parked(Question):
    """A standby has booted, and holds no cache."""

    holding: Holding


@dataclass(frozen=True)
class TakeOver(Message):
    """A standby may map the kept cache. It may read and write that once it has passed a `Barrier`."""

    knobs: Knobs


@dataclass(frozen=True)
class Asleep(Question):
    """A model has given its memory up for another. Its scheduler takes no step until the answer."""

    has_moved_weights: bool


@dataclass(frozen=True)
class WakeUp(Message):
    knobs: Knobs


@dataclass(frozen=True)
class Counts:
    prefill_steps: int = 0
    prefill_tokens: int = 0
    releases: int = 0
    idle_releases: int = 0
    withheld_releases: int = 0
    carves: int = 0
    overruns: int = 0
    faults: int = 0


@dataclass(frozen=True)
class NanCounts:
    """What a rank has done about NaN logits."""

    recomputes: int = 0
    flushes: int = 0
    failed_requests: int = 0


@dataclass(frozen=True)
class Sample(Message):
    reading: Reading
    peak_reserved_bytes: int  # the peaks are those of the last half minute
    peak_allocated_bytes: int
    headroom_bytes: int
    workspace_bytes: int
    knobs: Knobs
    knobs_step: int  # the prefill steps that had run when these knobs took effect
    counts: Counts
    decode_graph_bytes: int = 0
    pulse: int = 0  # rises with every step, and with every delivery of knobs at which no work was waiting
    learned: int = 0  # rises when one of its steps has taken more than the profile says
    compiling: bool = False  # one of its threads is in a compiler
    cache: CacheState | None = None
    nans: NanCounts = NanCounts()
    steps: int = 0  # of any kind
    kept: KeptState | None = None
    weights: WeightsState | None = None


@dataclass(frozen=True)
class Learned(Message):
    """The steps by which a rank has raised its profile."""

    version: int
    steps: tuple[Measurement, ...]


@dataclass(frozen=True)
class Heartbeat(Message):
    """From a process of the engine that is no rank."""

    process: str
    busy_s: float  # with one piece of work


@dataclass(frozen=True)
class IgnoredAborts(Message):
    """From the engine's HTTP server: a request whose client has left goes on, though it is aborted again and again."""

    decoding_s: float  # the least time for which it has done so


@dataclass(frozen=True)
class Activity(Message):
    """What one scheduler is working on. Each data-parallel group has one."""

    rank: int  # the group's first
    queued_requests: int = 0
    queued_tokens: int = 0
    longest_queued_s: float = 0
    prefilling_requests: int = 0
    decoding_requests: int = 0
    prefill_left_tokens: int = 0
    prefills: tuple[Prefill, ...] = ()  # the oldest
    cache_usage: float | None = None  # the share of the KV cache that running requests hold
    totals: TokenCounts = dataclasses.field(default_factory=TokenCounts)  # since the launch
    prefill_tokens_per_s: float = 0
    output_tokens_per_s: float = 0
    recent_prompt_tokens: int = 0
    recent_cached_tokens: int = 0
    symptoms: Symptoms = dataclasses.field(default_factory=Symptoms)  # since the launch


@dataclass(frozen=True)
class Failure(Message):
    rank: int | None  # None from a process that is not a rank
    cause: str
    detail: str = ""
    out_of_memory: bool = False
    misfit: Lever | None = None  # if the engine's insides are not what that lever's hooks took them for
    wrong_answers: bool = False
    precedes_keeping: bool = False  # the rank has loaded as the engine would alone, and has moved no weight yet
