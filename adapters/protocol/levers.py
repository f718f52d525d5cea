"""What Tidegate may do to an engine. A mode is the set of levers in force; metering and supervision need none."""

from enum import StrEnum


class Lever(StrEnum):
    KV = "kv"  # size the KV cache and the context
    CAP = "cap"  # keep the floor while the weights load, and cap the allocator
    RELEASE = "release"  # give cache back, and keep a workspace
    CHUNKS = "chunks"  # size prefill steps, and hold those that do not fit
    LOGITS = "logits"  # bound or stream an indexer's logits
    KNOBS = "knobs"  # change knobs while it serves


Levers = tuple[Lever, ...]
ALL_LEVERS: Levers = tuple(Lever)
