"""What the index says of a block, and which blocks a new generation adopts. Pure."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tidegate.adapters.keeping.checksums import WORD_BYTES

KEY_BYTES, LINK_BYTES = 36, 8
_FORMAT = struct.Struct(f"<{KEY_BYTES}sI{LINK_BYTES}sQ")
ENTRY_WORDS = _FORMAT.size // WORD_BYTES


class Entry(NamedTuple):
    key: bytes  # the engine's, which begins with a hash of the whole prefix
    prefix_tokens: int  # up to the block's end
    parent: bytes  # the first bytes of the hash of the block before it
    serial: int  # rises with each block, over all generations

    def pack(self) -> bytes:
        return _FORMAT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Entry":
        return cls(*_FORMAT.unpack(packed))


class Placement(NamedTuple):
    entries: dict[int, Entry]  # by the block that each will have, the coldest first
    sources: list[int]  # blocks beyond the new size, and where they are moved to
    targets: list[int]


def on_all_ranks(by_rank: Sequence[Mapping[int, bytes]]) -> dict[int, Entry]:
    first, *others = by_rank
    alike = (block for block, packed in first.items() if all(other.get(block) == packed for other in others))
    return {block: Entry.unpack(first[block]) for block in alike}


def place(entries: Mapping[int, Entry], blocks: int) -> Placement:
    """Fit the warmest into a cache of so many blocks, whose first is for padding."""
    distinct = {entries[block].key: block for block in _coldest_first(entries)}
    chosen = list(distinct.values())[max(0, len(distinct) - (blocks - 1)) :]
    sources, taken = [block for block in chosen if block >= blocks], set(chosen)
    targets = list(itertools.islice((block for block in range(1, blocks) if block not in taken), len(sources)))
    moved = dict(zip(sources, targets, strict=True))
    return Placement({moved.get(block, block): entries[block] for block in chosen}, sources, targets)


def _coldest_first(entries: Mapping[int, Entry]) -> list[int]:
    """A block is as warm as the newest one that follows it. So a prefix is evicted from its end."""
    deepest_first = sorted(entries, key=lambda block: -entries[block].prefix_tokens)
    warmth: dict[bytes, int] = {}
    for entry in map(entries.__getitem__, deepest_first):
        link = entry.key[:LINK_BYTES]
        warmth[link] = max(warmth.get(link, 0), entry.serial)
        warmth[entry.parent] = max(warmth.get(entry.parent, 0), warmth[link])
    return sorted(deepest_first, key=lambda block: warmth[entries[block].key[:LINK_BYTES]])
