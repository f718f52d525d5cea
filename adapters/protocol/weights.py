"""What the agent, the controller and a rank know of kept weights."""

from dataclasses import dataclass

REFUSAL = "the kept weights cannot be used"  # a rank's error begins so if it is to load them anew
DAMAGE = "no longer matches its checksum"  # and has this if a weight has changed
MOST_HOST_SHARE = 1 / 2  # of what a host has available, for the weights of a model that falls asleep


def weights_shelf(rank: int) -> str:
    return f"weights of rank {rank}"


@dataclass(frozen=True)
class KeepWeights:
    """What a launch does about the weights."""

    why_not: str = "memory.keep_weights is off"  # nothing if it keeps them for the next
    adopts: bool = False  # whether it maps those that the agent holds


@dataclass(frozen=True)
class WeightsLabel:
    """On a rank's shelf, from the end of the boot that has loaded them."""

    size_bytes: int
    loaded_ns: int  # since the epoch


@dataclass(frozen=True)
class WeightsState:
    size_bytes: int = 0  # that a restart would keep
    why_not: str = ""
    is_adopted: bool = False
    seconds: float = 0  # that keeping them has added to the boot, or else that the whole adoption has taken
    duplicated_bytes: int = 0  # that an adopting load has had a copy of
