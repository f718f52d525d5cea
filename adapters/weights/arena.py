"""The memory of a rank's kept weights: a region for each load, and their manifests, all on one shelf."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tidegate.adapters.protocol.holding import Shelf, Slab
from tidegate.adapters.protocol.weights import DAMAGE
from tidegate.adapters.protocol.wire import restore
from tidegate.adapters.resizing.backing import open_driver
from tidegate.adapters.resizing.device_memory import DeviceMemory, DeviceRegion
from tidegate.adapters.resizing.host_memory import HostMemory, HostRegion
from tidegate.adapters.resizing.spans import joined
from tidegate.adapters.weights.manifest import Entry, Manifest, Unfit
from tidegate.adapters.weights.storages import checksums

MANIFESTS = -1  # in place of a region's number
PIECE_BYTES = 256 << 20


class Arena:
    """One that adopts leaves the shelf and the memory alone, for as long as another generation may serve from them."""

    def __init__(self, device: Any, shelf: Shelf, adopts: bool) -> None:
        self._device, self._shelf = device, shelf
        owned = None if adopts else shelf
        self._memory: DeviceMemory | HostMemory
        if device.type == "cuda":
            self._memory = DeviceMemory(open_driver(exports=True), owned)
        else:
            self._memory = HostMemory(owned, "tidegate-weights")
        self._regions: list[DeviceRegion | HostRegion] = []
        self._tensors: list[Any] = []
        self._manifests: Sequence[Manifest] = ()  # once they are published or restored
        self._on_host: list[dict[range, Any]] = []  # by load

    @property
    def size_bytes(self) -> int:
        """Return what this process has put on the shelf."""
        return sum(region.size_bytes for region in self._regions)

    @property
    def filler_bytes(self) -> int:
        return self._memory.overhead_bytes

    @property
    def is_on_host(self) -> bool:
        return bool(self._on_host)

    def add(self, size_bytes: int) -> None:
        """Reserve the addresses for the next load."""
        self._regions.append(self._memory.region(size_bytes))
        self._tensors.append(self._regions[-1].tensor())

    def back(self, load: int, spans: Sequence[range]) -> None:
        """Have memory behind those bytes of a region, and no others."""
        self._memory.synchronize()
        self._regions[load].keep(joined(spans))
        self._memory.synchronize()

    def content(self, load: int, entry: Entry) -> Any:
        return self._tensors[load][entry.offset_bytes : entry.offset_bytes + entry.size_bytes]

    def address(self, load: int, entry: Entry) -> int:
        return int(self._tensors[load].untyped_storage().data_ptr() + entry.offset_bytes)

    def changed(self, load: int, manifest: Manifest) -> list[Entry]:
        """Return the entries that no longer match their checksums."""
        kept = [entry for entry in manifest.entries if entry.is_kept]
        self._memory.synchronize()
        sums = checksums((self.content(load, entry) for entry in kept), self._device)
        return [entry for entry, checksum in zip(kept, sums, strict=True) if checksum != entry.checksum]

    def new_filler(self, size_bytes: int) -> Any:
        return self._memory.region(size_bytes).tensor()

    def publish(self, manifests: Sequence[Manifest]) -> None:
        """They would not fit into a label."""
        self._manifests = manifests
        text = json.dumps(manifests, default=lambda record: vars(record) if dataclasses.is_dataclass(record) else None)
        with os.fdopen(os.memfd_create("tidegate-manifests"), "wb") as file:
            size_bytes = file.write(text.encode())
            file.flush()
            self._shelf.put(Slab(MANIFESTS, 0, size_bytes), file.fileno())

    def restore(self) -> list[Manifest]:
        """Map all that an earlier process has published."""
        manifests: list[Manifest] = []
        for slab, descriptor in self._shelf.slabs():
            if slab.region == MANIFESTS:
                manifests = [restore(Manifest, plain) for plain in json.loads(os.pread(descriptor, slab.size_bytes, 0))]
        if not manifests:
            raise Unfit("the agent no longer holds them")
        for manifest in manifests:
            self.add(manifest.size_bytes)
        for slab, descriptor in self._shelf.slabs():
            if slab.region != MANIFESTS:
                self._regions[slab.region].restore(slab, descriptor)
        for region in self._regions:
            region.finish_restoring()
        self._manifests = manifests
        return manifests

    def verify(self) -> None:
        for load, manifest in enumerate(self._manifests):
            if changed := self.changed(load, manifest):
                raise Unfit(f"{changed[0].name} {DAMAGE}")

    def move_to_host(self, spare_bytes: Callable[[], int]) -> None:
        """Give all memory back, and keep the addresses. No step may run before `move_back`.

        Other ranks may be doing the same, so `spare_bytes` is asked for each piece. If it is too little, nothing moves.
        """
        self._memory.synchronize()
        on_host: list[dict[range, Any]] = [{} for _ in self._regions]
        for copies, region, tensor in zip(on_host, self._regions, self._tensors, strict=True):
            for piece in _pieces(region.byte_spans):
                if spare_bytes() < len(piece):
                    return
                copies[piece] = tensor[piece.start : piece.stop].to("cpu", copy=True)
        self._on_host = on_host
        for load in range(len(self._regions)):
            self.back(load, [])
        self._shelf.clear()
        self._memory.shelf = self._shelf

    def move_back(self) -> None:
        """Bring the weights into new memory at the same addresses, check them, and put them on the shelf again."""
        for load, copies in enumerate(self._on_host):
            self.back(load, list(copies))
            for span, copy in copies.items():
                self._tensors[load][span.start : span.stop].copy_(copy)
        self._on_host = []
        self.verify()
        self.publish(self._manifests)


def _pieces(spans: Sequence[range]) -> Iterator[range]:
    for span in spans:
        yield from (span[at : at + PIECE_BYTES] for at in range(0, len(span), PIECE_BYTES))
