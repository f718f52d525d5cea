"""What a first load has left in each storage, and where a later one is to get that from."""

import bisect
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidegate.adapters.weights.inventory import LEAST_ADDRESS, Inventory, Item
from tidegate.adapters.weights.storages import LARGE_BYTES, bytes_of, checksums

ALIGNMENT_BYTES = 512  # as PyTorch's allocator has


class Unfit(Exception):
    """The weights cannot be kept, or the kept ones cannot be used. The message says why."""


class Source(enum.StrEnum):
    SHARED = "shared"  # a weight: every process maps the same memory
    COPIED = "copied"  # small, so each process has a copy that it may write to
    BUILT = "built"  # a buffer, still as the model's constructor has made it
    ZEROS = "zeros"  # a buffer that came later
    SCRATCH = "scratch"  # one that came later with no content, and that the warm-up has written to
    LOADED = "loaded"  # on the host or in memory of the engine's own, so each process loads it
    DROPPED = "dropped"  # a draft's, which has given way to the target's embedding or head


@dataclass(frozen=True)
class Entry:
    name: str
    source: Source
    size_bytes: int
    checksum: int
    is_parameter: bool
    offset_bytes: int = 0  # in the load's region, if it has a place there

    @property
    def is_kept(self) -> bool:
        return self.source in (Source.SHARED, Source.COPIED)

    @property
    def span(self) -> range:
        return range(self.offset_bytes, self.offset_bytes + _aligned(self.size_bytes))


@dataclass(frozen=True)
class Manifest:
    """Of one load: the model's, or a draft's."""

    entries: tuple[Entry, ...]
    facts: dict[str, str]  # the inventory's
    parameter_sizes: tuple[int, ...]  # in bytes, as the constructor has made them
    size_bytes: int  # of its region


def of(inventory: Inventory, built: Mapping[Any, int], parameter_sizes: Iterable[int], device: Any) -> Manifest:
    """`built` has the checksum of each buffer as the constructor left it. Raise `Unfit` if nothing may be moved."""
    if inventory.opaque:
        raise Unfit(f"the engine has packed {inventory.opaque[0]} into a form of its own")
    # By address, so that the allocator's segments become free one after the other while the weights are moved.
    items = sorted(inventory.items.items(), key=lambda named: named[1].storage.data_ptr())
    sums = checksums((bytes_of(item.storage) for _, item in items), device)
    entries, end_bytes = [], 0
    for (name, item), checksum in zip(items, sums, strict=True):
        source = _source(item, checksum, built.get(item.storage), device)
        entries.append(entry := Entry(name, source, item.storage.nbytes(), checksum, item.is_parameter, end_bytes))
        if entry.is_kept:
            end_bytes = entry.span.stop
    _require_no_addresses(inventory, entries)
    return Manifest(tuple(entries), inventory.facts, tuple(parameter_sizes), max(ALIGNMENT_BYTES, end_bytes))


def differences(manifest: Manifest, inventory: Inventory) -> list[str]:
    was, now = manifest.facts, inventory.facts
    return [
        f"{path} was {was.get(path, 'absent')}, and is {now.get(path, 'absent')}"
        for path in was | now
        if was.get(path) != now.get(path)
    ]


def _source(item: Item, checksum: int, built_checksum: int | None, device: Any) -> Source:
    storage = item.storage
    if not item.is_parameter and checksum == built_checksum:
        return Source.BUILT
    if storage.nbytes() < LARGE_BYTES:
        return Source.COPIED
    if storage.device != device or not storage.resizable():  # only the allocator's are
        return Source.LOADED
    if not item.is_parameter and checksum == 0 and not bytes_of(storage).any():
        return Source.ZEROS
    return Source.SHARED


def _require_no_addresses(inventory: Inventory, entries: Iterable[Entry]) -> None:
    """The address of a weight would be wrong once that is moved, and any address would be wrong in the next process."""
    import torch

    moved, anywhere, numbers = [], [], dict(inventory.addresses)
    for entry in entries:
        item = inventory.items[entry.name]
        if entry.source == Source.SHARED:
            moved.append(range(item.storage.data_ptr(), item.storage.data_ptr() + entry.size_bytes))
        if item.has_words and entry.size_bytes < LARGE_BYTES:
            words = bytes_of(item.storage)[: entry.size_bytes // 8 * 8].view(torch.int64).tolist()
            large = {word: entry.name for word in words if word >= LEAST_ADDRESS}
            numbers |= large
            if entry.is_kept:
                anywhere.append(large)
    for candidates, spans in [(numbers, moved), *((large, _mappings()) for large in anywhere if large)]:
        if path := _first_within(candidates, spans):
            raise Unfit(f"{path} holds an address, which would not stay right")


def _first_within(numbers: Mapping[int, str], spans: list[range]) -> str:
    """The spans are sorted."""
    for number, path in numbers.items():
        place = bisect.bisect_right(spans, number, key=lambda span: span.start)
        if place and number in spans[place - 1]:
            return path
    return ""


def _mappings() -> list[range]:
    """A GPU's addresses are among them."""
    bounds = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_bytes().decode("latin-1").splitlines()
    )
    return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
