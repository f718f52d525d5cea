"""What a scheduler and its ranks tell each other about the disk. The engine's own messages carry it."""

import sys
from dataclasses import dataclass
from enum import StrEnum

Key = bytes  # the engine's hash of a block, which covers all tokens before it too
CANARY_SALT = "tidegate-canary-"  # a request whose salt starts so neither reads the disk nor writes to it


def log(message: str) -> None:
    print(f"tidegate: prefix_cache.disk: {message}", file=sys.stderr, flush=True)


class Fault(StrEnum):
    DROPPED = "the blocks were needed for something else"
    SLOW = "the disk is too slow"
    DISK = "the disk has failed"
    NAN = "a block has NaN"


@dataclass(frozen=True)
class Ticket:
    """One load or store, which every rank carries out for its own part of the blocks."""

    number: int
    keys: tuple[Key, ...]


@dataclass(frozen=True)
class Outcome:
    """How a ticket has ended on one rank."""

    number: int
    fault: Fault | None = None
    detail: str = ""


@dataclass(frozen=True)
class Orders:
    """A rank publishes first, and then removes."""

    publish: tuple[Key, ...] = ()
    remove: tuple[Key, ...] = ()


@dataclass(frozen=True)
class Listing:
    """What a rank has found in its folder at boot."""

    keys: tuple[Key, ...] = ()  # the oldest first
    capacity_bytes: int = 0
    problem: str = ""
