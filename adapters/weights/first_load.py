"""A boot that loads the weights as the engine would alone, and then moves them into memory that the agent holds."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tidegate.adapters.memory.exhaustion import EMPTY_BYTES
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.weights import inventory, manifest
from tidegate.adapters.weights.arena import Arena
from tidegate.adapters.weights.manifest import Entry, Manifest, Source, Unfit
from tidegate.adapters.weights.storages import bytes_of, checksums, point_at

MOVES = 16  # where there is room; each waits for the device
UNUSED_SHARE = 1 / 64  # of the weights: so much may stay held for the next load, though the model has let go of it


class FirstLoad:
    """Its calls raise `Unfit` if the weights cannot be kept. The model is sound even then."""

    def __init__(self, arena: Arena, device: Any, meter: Meter, room_bytes: Callable[[], int]) -> None:
        self._arena, self._device, self._meter, self._room_bytes = arena, device, meter, room_bytes
        self._manifests: list[Manifest] = []
        self._moved: list[dict[Entry, weakref.ref[Any]]] = []  # by load, as long as the region backs them
        self._earlier: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of the loads so far
        self._built: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._parameter_sizes: set[int] | None = None

    def constructed(self, model: Any) -> None:
        items = inventory.take(model, self._earlier).items.values()
        buffers = [item.storage for item in items if not item.is_parameter]
        self._built.update(zip(buffers, checksums(map(bytes_of, buffers), self._device), strict=True))
        self._parameter_sizes = {item.storage.nbytes() for item in items if item.is_parameter}

    def loaded(self, model: Any) -> None:
        sizes, self._parameter_sizes = self._parameter_sizes, None
        if sizes is None:
            raise Unfit("the engine's loader has made the model in a way of its own")
        self._meter.synchronize()
        held = inventory.take(model, self._earlier)
        plan = manifest.of(held, self._built, sizes, self._device)
        self._earlier.update(item.storage for item in held.items.values())
        self._arena.add(plan.size_bytes)
        self._manifests.append(plan)
        self._moved.append({})
        self._meter.release()
        for entries in self._batches([entry for entry in plan.entries if entry.is_kept]):
            self._move(entries, [held.items[entry.name].storage for entry in entries])

    def release_unused(self, is_kept: bool) -> None:
        """Give back what the models have let go of since their loads. A draft does so with its embedding and head.

        The next load cannot do without the target's, from which the engine may have made something else.
        """
        for load, moved in enumerate(self._moved):
            unused = {entry for entry, storage in moved.items() if entry.source == Source.SHARED and storage() is None}
            if is_kept and load == 0:
                if sum(entry.size_bytes for entry in unused) > UNUSED_SHARE * self._manifests[0].size_bytes:
                    largest = max(unused, key=lambda entry: entry.size_bytes)
                    raise Unfit(f"the engine has replaced weights after the load, such as {largest.name}")
            elif unused:
                self._moved[load] = {entry: storage for entry, storage in moved.items() if entry not in unused}
                self._arena.back(load, [entry.span for entry in self._moved[load]])
                self._count()
                self._relabel(load, unused, Source.DROPPED)

    def confirm(self) -> int:
        """Publish the weights, now that the warm-up has shown what the engine writes to. Return their bytes."""
        if not self._manifests:
            raise Unfit("the engine has loaded them with a loader that Tidegate does not know")
        for load, plan in enumerate(self._manifests):
            changed = self._arena.changed(load, plan)
            if weights := [entry.name for entry in changed if entry.is_parameter or entry.source != Source.SHARED]:
                raise Unfit(f"the engine has written to {weights[0]} after the load")
            self._relabel(load, set(changed), Source.SCRATCH)
        self._arena.publish(self._manifests)
        return self._arena.size_bytes

    def _batches(self, entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
        """A batch takes its memory twice for a moment."""
        start = 0
        while start < len(entries):
            room_bytes, first = self._room_bytes() - EMPTY_BYTES, entries[start]
            if first.size_bytes > room_bytes:
                raise Unfit(f"there was no room to move {first.name}, of {first.size_bytes >> 20:,} MiB")
            end_bytes = first.offset_bytes + min(room_bytes // 2, entries[-1].span.stop // MOVES)
            stop = start + 1
            while stop < len(entries) and entries[stop].span.stop <= end_bytes:
                stop += 1
            yield entries[start:stop]
            start = stop

    def _move(self, entries: Sequence[Entry], storages: Sequence[Any]) -> None:
        load = len(self._manifests) - 1
        try:
            self._arena.back(load, [range(entries[-1].span.stop)])
        except (MemoryError, OSError) as error:
            raise Unfit(f"the memory for them could not be had: {error}") from error
        for entry, storage in zip(entries, storages, strict=True):
            self._arena.content(load, entry).copy_(bytes_of(storage))
        self._meter.synchronize()
        for entry, storage in zip(entries, storages, strict=True):
            self._moved[load][entry] = weakref.ref(storage)
            if entry.source == Source.SHARED:
                point_at(storage, self._arena.address(load, entry))
        self._meter.release()
        self._count()

    def _count(self) -> None:
        self._meter.count_weights(self._arena.size_bytes + self._arena.filler_bytes)

    def _relabel(self, load: int, entries: set[Entry], source: Source) -> None:
        plan = self._manifests[load]
        relabelled = (
            dataclasses.replace(entry, source=source) if entry in entries else entry for entry in plan.entries
        )
        self._manifests[load] = dataclasses.replace(plan, entries=tuple(relabelled))
