"""What the agent, the controller and a rank know of a kept KV cache."""

from dataclasses import dataclass


def cache_shelf(rank: int) -> str:
    return f"cache of rank {rank}"


@dataclass(frozen=True)
class Keep:
    """What a launch does about the kept cache."""

    why_not: str = "prefix_cache.keep is off"  # nothing if it keeps its cache for the next
    fingerprint: str = ""
    adopts: bool = False  # whether it takes over the last one's


@dataclass(frozen=True)
class CacheLabel:
    """On a rank's shelf, from the first block that it publishes."""

    fingerprint: str
    layout: str  # a digest of what the engine has chosen for this device
    most_blocks: int  # that it has addresses for, which sets where each layer begins
    measured_blocks: int = 0  # what the engine's own measurement allowed in a boot with no memory held
    most_side_blocks: int = 0  # likewise for a pool of windows or states beside the cache


@dataclass(frozen=True)
class StandbyPlan:
    """How a generation boots beside the one that serves, whose cache it leaves alone until it takes over."""

    scratch_tokens: int  # the size of its own cache, for warm-up and the canary
    loan_bytes: int  # all that a rank may take until it has booted, beside the weights that it shares
    label: CacheLabel  # of a serving rank, for its sizes


@dataclass(frozen=True)
class Adoption:
    """What a generation has found of the last one's cache."""

    tokens: int = 0
    changed_blocks: int = 0  # that fail their checksum on some rank
    why_cold: str = ""
    mapping_s: float = 0
    checking_s: float = 0


@dataclass(frozen=True)
class KeptState:
    tokens: int = 0  # that a restart would keep
    why_not: str = ""
    adoption: Adoption | None = None  # once the scheduler has settled it
