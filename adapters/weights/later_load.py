"""A boot that runs the engine's loader on phantoms, and then gives each storage what the first load left in it."""

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.weights import inventory, operators
from tidegate.adapters.weights.arena import Arena
from tidegate.adapters.weights.manifest import Entry, Source, Unfit, differences
from tidegate.adapters.weights.phantoms import Phantoms
from tidegate.adapters.weights.storages import bytes_of, checksums, point_at

SHOWN_PROBLEMS = 6


class LaterLoad:
    """Its calls raise `Unfit` unless the model is known to be as after the first load. It must not serve then."""

    def __init__(self, arena: Arena, device: Any) -> None:
        self._arena, self._device = arena, device
        self._manifests = arena.restore()
        self._load = 0  # the number of the present one
        self.duplicated_bytes = 0  # of weights that the loader has given memory all the same, until the load's end
        self._phantoms: Phantoms | None = None
        self._earlier: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of the loads so far
        self._built: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._to_be_dropped: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
        arena.verify()

    def load(self, load_model: Callable[[], Any]) -> Any:
        if self._load == len(self._manifests):
            raise Unfit("the engine loads more models than it did")
        sizes = self._manifests[self._load].parameter_sizes
        phantoms = self._phantoms = Phantoms(self._device, self._arena.new_filler, sizes)
        with phantoms.in_force():
            model = load_model()
        self._phantoms = None
        if problems := list(self._fill_in(model, phantoms)):
            shown = "; ".join(list(dict.fromkeys(problems))[:SHOWN_PROBLEMS])
            raise Unfit(f"the model has come out differently (places: {len(problems):,}): {shown}")
        self._load += 1
        return model

    def constructed(self, model: Any) -> None:
        if (phantoms := self._phantoms) is None:
            return
        entries = self._manifests[self._load].entries
        weights = {entry.name for entry in entries if entry.source in (Source.SHARED, Source.DROPPED)}
        with operators.unobserved():
            items = inventory.take(model, self._earlier).items
            buffers = [item.storage for name, item in items.items() if not item.is_parameter and name not in weights]
            for storage in buffers:
                phantoms.make_real(storage)
            self._built.update(zip(buffers, checksums(map(bytes_of, buffers), self._device), strict=True))
        phantoms.is_constructing = False

    def confirm(self) -> None:
        if self._load < len(self._manifests):
            raise Unfit("the engine has loaded fewer models than it did")
        for name, _ in self._to_be_dropped.values():
            raise Unfit(f"the draft still has its {name}, which it had let go of")
        self._arena.verify()

    def _fill_in(self, model: Any, phantoms: Phantoms) -> Iterator[str]:
        """Yield all that is not as it was after the first load."""
        manifest, held = self._manifests[self._load], inventory.take(model, self._earlier)
        yield from (f"{operator} keeps weights in a form of its own" for operator in phantoms.escapes)
        yield from differences(manifest, held)
        sizes = {name: item.storage.nbytes() for name, item in held.items.items()}
        entries = [entry for entry in manifest.entries if sizes.get(entry.name) == entry.size_bytes]
        own = [entry for entry in entries if entry.source in (Source.COPIED, Source.BUILT, Source.LOADED)]
        sums = checksums((bytes_of(held.items[entry.name].storage) for entry in own), self._device)
        found = dict(zip(own, sums, strict=True))
        for entry in entries:
            if not self._fill(entry, held.items[entry.name].storage, found.get(entry), phantoms):
                yield f"{entry.name} is not kept, being {entry.source}, and has other content"
        self._earlier.update(item.storage for item in held.items.values())
        if phantoms.living or phantoms.garbage:  # dead, or else a library's buffers
            gc.collect()
        lost = (phantom.made_by for phantom in phantoms.living.values() if phantom.is_lost)
        for made_by in (*lost, *phantoms.garbage.values()):
            yield f"a tensor outside the model is made by {made_by}"
        for storage in [storage for storage, phantom in phantoms.living.items() if not phantom.is_lost]:
            phantoms.make_real(storage)

    def _fill(self, entry: Entry, storage: Any, checksum: int | None, phantoms: Phantoms) -> bool:
        """Return whether the storage now has what it had after the first load."""
        phantom, is_garbage = phantoms.living.get(storage), storage in phantoms.garbage
        phantoms.garbage.pop(storage, None)
        match entry.source:
            case Source.SHARED:
                self.duplicated_bytes += 0 if phantom else entry.size_bytes
                point_at(storage, self._arena.address(self._load, entry))
            case Source.COPIED:
                if checksum != entry.checksum:
                    bytes_of(storage).copy_(self._arena.content(self._load, entry))
            case Source.ZEROS:
                phantoms.make_real(storage)
                bytes_of(storage).zero_()
            case Source.SCRATCH:
                if phantom is None or phantom.is_lost:
                    return False
                phantoms.make_real(storage)
            case Source.DROPPED:
                self._to_be_dropped[storage] = (entry.name, phantom)
                if twin := self._twin_address(entry):  # the engine may compare the two before it lets go of this one
                    point_at(storage, twin)
            case Source.BUILT:
                return checksum == self._built.get(storage)
            case Source.LOADED:
                return checksum == entry.checksum and not (phantom or is_garbage)
        phantoms.living.pop(storage, None)
        return True

    def _twin_address(self, entry: Entry) -> int | None:
        """Find a weight of the target with the same content."""
        for other in self._manifests[0].entries:
            if other.source == Source.SHARED and (other.size_bytes, other.checksum) == (
                entry.size_bytes,
                entry.checksum,
            ):
                return self._arena.address(0, other)
        return None
