"""What a KV cache costs, how an engine would size it, and how large it is."""

from dataclasses import dataclass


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
class Addresses:
    """The addresses of a cache that can be resized."""

    most_tokens: int
    bytes_per_token: float  # of the memory behind them
    granule_bytes: int = 0  # that memory comes in steps of this size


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
