"""What ranks and the controller say to each other, one JSON line a message.

At each barrier of a boot, every rank asks a `Question` and blocks; the controller answers all of them at once:

    Hello -> Terms,  Loading -> Caps,  Loaded -> Allowance,  Probing -> ProbeShape ... Proceed,  Offer -> Agreement,
    Probing -> ProbeShape ... Proceed (only if the offer said that it rehearses),  Confirmation -> Go

Under terms with no budget, only Hello, Loading and Confirmation are left. After that a rank only sends `Sample`s and
what it has `Learned`. A `Barrier` or a `Failure` may come at any time.
`Offer` and its parts are also stored in boot reports, so a change to them needs a new report version.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import ClassVar

from tidegate.adapters.protocol.levers import MANAGING, Lever, Levers
from tidegate.adapters.protocol.wire import Interned, restore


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
class Reading:
    """One rank's memory at one moment."""

    source: str  # where `available_bytes` comes from: cuda, host or cgroup
    pool: str  # the same for all ranks that draw on one device, host or cgroup; a cgroup's is HOST/CGROUP
    total_bytes: int
    available_bytes: int  # of the whole pool
    reserved_bytes: int  # what this rank has taken from the pool
    allocated_bytes: int  # the part of that which is in use
    limit_bytes: int | None = None
    free_bytes: int | None = None  # on an integrated GPU: the part of `available_bytes` that is not page cache
    host_available_bytes: int | None = None  # where the pool is a cgroup

    @property
    def host(self) -> str:
        """The pool that its cgroup is in, or else its own."""
        return self.pool.partition("/")[0]

    @property
    def usable_bytes(self) -> int:
        """What this rank could still take, under its limit too."""
        if self.limit_bytes is None:
            return self.available_bytes
        return max(0, min(self.available_bytes, self.limit_bytes - self.reserved_bytes))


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
class Terms(Message):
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


@dataclass(frozen=True)
class ProbeShape(Message, Interned):
    """The shape of one step. With no chunk it only decodes, and one of its requests has the prefix."""

    chunk_tokens: int
    prefix_tokens: int  # summed over its requests
    requests: int = 1  # that share the chunk
    workspace_percent: int = 0  # run it in a workspace of so much of its plain peak
    logits_bytes: int = 0  # only in reports of release 0.2, whose probe also tried a smaller logits budget
    decodes: int = 0  # the requests that decode in it, with their drafts
    logprobs: bool = False  # of the prompt
    images: bool = False  # or any other input for an encoder

    @property
    def plain(self) -> "ProbeShape":
        return ProbeShape(self.chunk_tokens, self.prefix_tokens)

    @property
    def is_plain(self) -> bool:
        return self.is_alone and not (self.workspace_percent or self.logits_bytes)

    @property
    def width(self) -> int:
        """All requests in the step."""
        return self.requests + self.decodes if self.chunk_tokens else self.decodes

    @property
    def is_batch(self) -> bool:
        """Requests that only decode or sample."""
        return not self.chunk_tokens or (self.requests == self.chunk_tokens > 1 and not self.decodes)

    def includes(self, other: "ProbeShape") -> bool:
        """Tell whether it is at least as large in every way, and of every kind that the other is."""
        sizes = (self.chunk_tokens, self.prefix_tokens, self.width, self.logprobs, self.images)
        other_sizes = (other.chunk_tokens, other.prefix_tokens, other.width, other.logprobs, other.images)
        is_same_kind = bool(self.workspace_percent) == bool(other.workspace_percent)
        return is_same_kind and all(size >= other_size for size, other_size in zip(sizes, other_sizes, strict=True))

    @property
    def is_alone(self) -> bool:
        """One prompt's chunk, and nothing else."""
        return self.requests == 1 and not (self.decodes or self.logprobs or self.images)

    def __str__(self) -> str:
        if not self.chunk_tokens:
            return f"{self.decodes} decoding requests"
        if self.requests == self.chunk_tokens > 1:
            return f"{self.requests} requests"
        parts = [
            f"a chunk of {self.chunk_tokens:,} tokens on a prefix of {self.prefix_tokens:,}",
            f"for {self.requests} requests" if self.requests > 1 else "",
            f"beside {self.decodes} decoding requests" if self.decodes else "",
            "with prompt logprobs" if self.logprobs else "",
        ]
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Measurement:
    shape: ProbeShape
    live_bytes: int  # the step's peak, above what stays
    reserved_bytes: int  # the same with the allocator's rounding, from an empty cache
    seconds: float
    error: str = ""  # why the engine could not run it; its sizes then mean nothing


@dataclass(frozen=True)
class Reach:
    """The shapes that the probe can run."""

    context_tokens: int
    page_tokens: int  # a prefix is a multiple of this
    requests: int  # in one batch
    decode_tokens: int = 0  # what a decoding request takes of a step; 0 if this probe cannot decode
    mixes: bool = False  # whether requests decode in the same step as a chunk
    logprobs: bool = False
    chunk_page_tokens: int = 1  # a chunk is a multiple of this
    can_carve: bool = False  # whether a workspace works with this allocator


@dataclass(frozen=True)
class Probing(Question):
    reading: Reading
    reach: Reach
    measured: tuple[Measurement, ...]


@dataclass(frozen=True)
class Probed:
    measured: tuple[Measurement, ...]
    max_requests: int
    seconds: float
    first_step_seconds: float = 0  # the part of that which the engine's first step would have taken anyway
    served: tuple[Measurement, ...] = ()  # steps that took more than those say, on the engine as it serves
    too_large: tuple[Measurement, ...] = ()  # an earlier boot ran out of memory on each, so it takes at least that
    decode_tokens: int = 0  # what each request that decodes beside a chunk adds to its step
    step_tokens: int = 0  # the most that the engine runs in a step, those included
    logits_bytes: int = 0  # only in reports of release 0.2
    expandable: bool = False  # whether the allocator has expandable segments
    backend_bytes: int = 0  # what the attention backends hold beside the cache


@dataclass(frozen=True)
class Allowance(Message):
    """Roughly what the tightest rank can spend, for the pools that an engine sizes in proportion to its KV cache."""

    cache_bytes: int
    logits_budget_bytes: int | None  # None leaves it to the engine
    cap_bytes: tuple[int | None, ...]  # by rank
    stored: Probed | None = None  # the profile of an earlier boot, which then needs only a check


@dataclass(frozen=True)
class StateCost:
    """A hybrid's recurrent states, where they have a pool of their own."""

    slot_bytes: int
    slots_per_request: int
    request_bytes: int  # beside its slots: the states of its drafts
    requests: int  # the most that are to run at once
    kv_ratio: float  # the engine's own split: bytes of states for each byte of KV cache

    def bytes_for(self, slots: int) -> int:
        return slots * self.slot_bytes + min(self.requests, slots // self.slots_per_request) * self.request_bytes


@dataclass(frozen=True)
class KvCost:
    """What a KV cache costs one rank."""

    bytes_per_token: float
    fixed_bytes: int  # whatever its size: state pools, page tables and attention workspaces
    page_tokens: int
    spare_tokens: int = 0  # the cache must be this much larger than a request for the engine to admit it
    bytes_per_context_token: float = 0  # how `fixed_bytes` grows with the context that the engine is launched with
    splits_pages: bool = False  # whether a chunk may end inside a page
    states: StateCost | None = None
    block_bytes: int = 0  # set where every running request needs one block of the cache for its state
    fixed_blocks: float = 0  # of those, the ones in `fixed_bytes`


@dataclass(frozen=True)
class FractionRule:
    """How the engine would size its cache from its own flag for a fraction of the memory."""

    whole_bytes: int  # what it takes the fraction of
    charged_bytes: int  # what it pays from that before the cache, such as the weights

    def cache_bytes(self, fraction: float) -> int:
        return int(fraction * self.whole_bytes) - self.charged_bytes


@dataclass(frozen=True)
class EngineFigures:
    """What the engine has worked out for itself."""

    peak_bytes: int = 0  # of its own profile run or by its rule of thumb, if that has more in it than the probe
    graphs_bytes: int = 0  # its estimate; once `warmed_up`, what capture and warm-up took
    margin_fraction: float = 0  # its rule of thumb, for a boot without a probe
    most_kv_tokens: int | None = None  # what its own measurement allows, with its margin
    min_chunk_tokens: int = 1  # under this it would never admit some requests
    native: tuple[str, ...] = ()  # the parts of the job that it does itself, for people
    whole_tokens: int = 0  # of the largest image that it cannot split over steps
    max_requests: int = 0
    skips_sizes: bool = False  # the size of a step is known before it is scheduled, so there can be a `Gap`
    rehearses: bool = False  # it runs steps again once it has its real cache, its graphs and its draft model


@dataclass(frozen=True)
class Offer(Question):
    """A rank's own memory after clean-up, and what a KV cache and a step would cost it."""

    reading: Reading
    weights_bytes: int
    kv: KvCost
    model_context_tokens: int
    probed: Probed | None = None
    engine: EngineFigures = EngineFigures()
    provisional: bool = False  # the engine will warm up under this ceiling, and the rank will offer again
    warmed_up: bool = False
    fraction_rule: FractionRule | None = None  # None in a report from before version 3


@dataclass(frozen=True)
class Agreement(Message):
    kv_tokens: int | None  # None leaves it to the engine
    transient_bytes: int
    chunk_tokens: int | None = None  # the largest step to warm up and to capture
    state_slots: int = 0
    most_kv_tokens: int = 0  # to reserve addresses for, where the cache can be resized


@dataclass(frozen=True)
class Addresses:
    """The addresses of a cache that can be resized."""

    most_tokens: int
    bytes_per_token: float  # of the memory behind them
    granule_bytes: int = 0  # that memory comes in steps of this size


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
    why_fixed: str = ""  # if the terms have that lever, and this kind of cache cannot be resized


@dataclass(frozen=True)
class ChunkLimit:
    chunk_tokens: int
    prefix_tokens: int  # the longest on which it fits


@dataclass(frozen=True)
class Gap:
    """No step may have a size between these two. Attention splits such a step over the GPU, and that takes more memory
    than a larger one does."""

    LEAST_PREFILL_TOKENS: ClassVar[int] = 64  # a step gets so many even if its decoding alone reaches the gap

    low_tokens: int
    high_tokens: int

    def forbids(self, tokens: int) -> bool:
        return self.low_tokens < tokens < self.high_tokens

    def cut(self, tokens: int) -> int:
        return self.low_tokens if self.forbids(tokens) else tokens


@dataclass(frozen=True)
class Split:
    """Attention splits the short prompts and the decoding of a step over the GPU as one, even beside longer prompts."""

    prompt_tokens: int  # the longest that counts as short
    step_tokens: int  # the most that are split
    weight: int  # how many other tokens take the memory of one of them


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
class CacheState:
    """Of a KV cache that can be resized."""

    kv_tokens: int
    wanted_tokens: int
    busy: bool = False  # running requests need more than is wanted
    refusal: str = ""  # why it has not grown under the sample's knobs
    returned_bytes: int = 0  # how far it is below its full size; negative above it
    serial: int = 0  # rises with each change
    unreturned_bytes: int = 0  # what it has given up, with no rise in the available memory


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
class Failure(Message):
    rank: int | None  # None from a process that is not a rank
    cause: str
    detail: str = ""
    out_of_memory: bool = False
    misfit: Lever | None = None  # if the engine's insides are not what that lever's hooks took them for
