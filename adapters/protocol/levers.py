"""What Tidegate may do to an engine, and which of that a build and a layout get. Metering and supervision need none."""

from collections.abc import Mapping
from enum import StrEnum


class Lever(StrEnum):
    KV = "kv"  # size the KV cache and the context
    PROBE = "probe"  # measure steps at boot, keep a workspace for them, and learn from real ones
    CEILING = "ceiling"  # let the engine size its cache, from the memory above the floor
    CAP = "cap"  # keep the floor while the engine boots, and cap the allocator
    RELEASE = "release"  # give cache back
    KNOBS = "knobs"  # change knobs while it serves
    CHUNKS = "chunks"  # change the size of prefill steps
    HOLDS = "holds"  # size each step by its prefixes, and hold those that do not fit
    LOGITS = "logits"  # bound or stream an indexer's logits
    RESIZE = "resize"  # change the size of the KV cache while it serves
    PAUSES = "pauses"  # size chunks by time while others decode or wait
    SHARING = "sharing"  # give decoding its share of the time beside a long prompt
    ORDERING = "ordering"  # let short prompts go first


Levers = tuple[Lever, ...]
Lacks = Mapping[Lever, str]  # with the reason

SCHEDULING: Levers = (Lever.PAUSES, Lever.SHARING, Lever.ORDERING)
MANAGING: Levers = tuple(lever for lever in Lever if lever != Lever.CEILING)
GUARDING: Levers = tuple(lever for lever in Lever if lever not in (Lever.KV, Lever.PROBE, Lever.RESIZE))
MODES: dict[str, Levers] = {"auto": MANAGING, "manage": MANAGING, "guard": GUARDING, "observe": (Lever.PROBE,)}


def sizes_cache(levers: Levers) -> bool:
    """Whether Tidegate tells the engine the memory for its KV cache."""
    return Lever.KV in levers or Lever.CEILING in levers


def against_managing(lacks: Lacks, probe: bool = True) -> Lacks:
    """`manage` does without an indexer's lever, with a cache of one size, and with the engine's own scheduling."""
    needed = set(MANAGING) - {Lever.LOGITS, Lever.RESIZE, *SCHEDULING, *([] if probe else [Lever.PROBE])}
    return {lever: reason for lever, reason in lacks.items() if lever in needed}


def grant(asked: str, lacks: Lacks, probe: bool = True) -> tuple[str, Levers]:
    """The mode in force, and its levers. It is for the caller to refuse a `manage` that lacks any."""
    mode = asked if asked != "auto" else "guard" if against_managing(lacks, probe) else "manage"
    return mode, tuple(lever for lever in MODES[mode] if lever not in lacks and (probe or lever != Lever.PROBE))


def describe(lacks: Lacks) -> list[str]:
    """One phrase for each reason."""
    by_reason: dict[str, list[str]] = {}
    for lever in Lever:
        if lever in lacks:
            by_reason.setdefault(lacks[lever], []).append(lever)
    return [f"no {', '.join(levers)}: {reason}" for reason, levers in by_reason.items()]
