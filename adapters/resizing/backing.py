"""The memory behind a KV cache: addresses for the largest size, and memory only for the present one."""

import contextlib
import copy
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tidegate.adapters.protocol.holding import Shelf
from tidegate.adapters.resizing.cuda_driver import Driver
from tidegate.adapters.resizing.device_memory import DeviceMemory, DeviceRegion
from tidegate.adapters.resizing.host_memory import HostMemory, HostRegion
from tidegate.adapters.resizing.spans import joined, spans_of, without

MOVED_AT_ONCE_BYTES = 8 << 20


class Segment(NamedTuple):
    """A part of a tensor that has a row for each block."""

    offset_bytes: int
    block_bytes: int


def why_no_reserve(device: str) -> str:
    """Say why addresses cannot be reserved for free on this host, or nothing if they can."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return "`ulimit -v` leaves no addresses to reserve"
    if device == "cuda":
        try:
            open_driver()
        except OSError as error:
            return f"the CUDA driver cannot map memory in parts: {error}"
    elif (policy := Path("/proc/sys/vm/overcommit_memory")).exists() and policy.read_text().strip() == "2":
        return "vm.overcommit_memory=2 leaves no addresses to reserve"
    return ""


def open_driver(exports: bool = False) -> Driver:
    import torch

    return Driver(torch.cuda.current_device(), exports)


class Side(NamedTuple):
    """A pool beside the cache, with blocks of its own, whose number stays as it is."""

    name: str
    backing: "Backing"
    blocks: int


class Backing:
    """With a shelf, the node's agent holds the memory too, so that it outlives this process."""

    def __init__(self, most_blocks: int, device: str = "cpu", shelf: Shelf | None = None) -> None:
        self._device, self._shelf = device, shelf
        self._memory = DeviceMemory(open_driver(shelf is not None), shelf) if device == "cuda" else HostMemory(shelf)
        self._all_regions: list[DeviceRegion | HostRegion] = []  # by their numbers, with those of the side
        self._start_empty(most_blocks)

    def _start_empty(self, most_blocks: int) -> None:
        self.most_blocks = most_blocks
        self.side: Side | None = None
        self.tensors: list[tuple[Any, Sequence[Segment]]] = []  # of bytes, by region
        self._tables: list[Any] = []
        self._regions: list[tuple[DeviceRegion | HostRegion, Sequence[Segment]]] = []
        self._rows: list[Any] = []  # by segment
        self.spans: Sequence[range] = ()

    @property
    def block_bytes(self) -> int:
        return sum(segment.block_bytes for _, segments in self._regions for segment in segments)

    @property
    def block_rows(self) -> list[Any]:
        """Return the engine's segments, each as a tensor with a row of bytes for each block."""
        return self._rows[: len(self._rows) - len(self._tables)]

    @property
    def size_bytes(self) -> int:
        return sum(region.size_bytes for region in self._all_regions) + self._memory.overhead_bytes

    def bytes_for(self, blocks: int) -> int:
        """Each segment takes whole granules."""
        granules = self._granules_for(blocks) + (self.side.backing._granules_for(self.side.blocks) if self.side else 0)
        return granules * self._memory.granule_bytes + self._memory.overhead_bytes

    def _granules_for(self, blocks: int) -> int:
        return sum(-(-blocks * int(rows.shape[1]) // self._memory.granule_bytes) for rows in self._rows)

    def add_side(self, name: str, blocks: int, most_blocks: int) -> None:
        """Its memory is counted, backed and restored with this one's."""
        side = copy.copy(self)
        side._start_empty(most_blocks)
        self.side = Side(name, side, blocks)

    def with_side(self) -> list["Backing"]:
        return [self, self.side.backing] if self.side else [self]

    def add(self, size_bytes: int, segments: Sequence[Segment], address: int | None = None) -> Any:
        """Return a tensor of so many bytes. `address` is that of the engine's own reservation on a GPU."""
        self._regions.append((region := self._memory.region(size_bytes, address), segments))
        self._all_regions.append(region)
        whole = region.tensor()
        self.tensors.append((whole, segments))
        for offset_bytes, block_bytes in segments:
            self._rows.append(whole.narrow(0, offset_bytes, self.most_blocks * block_bytes).view(self.most_blocks, -1))
        return whole

    def whole(self) -> tuple[Any, list[Segment]]:
        """Return one tensor over all regions, and their segments in it. What lies between them must not be read."""
        first = min(tensor.data_ptr() for tensor, _ in self.tensors)
        end = max(tensor.data_ptr() + len(tensor) for tensor, _ in self.tensors)
        places = ((tensor.data_ptr() - first, segment) for tensor, segments in self.tensors for segment in segments)
        return self._memory.tensor(first, end - first), [Segment(at + offset, size) for at, (offset, size) in places]

    def add_table(self, row_bytes: int) -> Any:
        """Return a row of bytes for each block, which is moved and zeroed with it, and zeroed when it is given up."""
        self.add(self.most_blocks * row_bytes, [Segment(0, row_bytes)])
        self._tables.append(self._rows[-1])
        return self._rows[-1]

    def in_place_of_zeros(
        self, segments_of: Callable[[Any], Sequence[Segment]]
    ) -> contextlib.AbstractContextManager[Any]:
        """Meanwhile it gives the memory for each `torch.zeros` on its device in which `segments_of` finds any."""
        import torch

        add, device = self.add, self._device

        class Interception(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                kwargs = kwargs or {}
                if function is torch.zeros and torch.device(kwargs.get("device") or "cpu").type == device:
                    wanted = function(*args, **{**kwargs, "device": "meta", "pin_memory": False})
                    if segments := segments_of(wanted):
                        return add(wanted.nbytes, segments).view(wanted.dtype).view(wanted.shape)
                return function(*args, **kwargs)

        return Interception()

    def keep(self, spans: Sequence[range]) -> None:
        """Back these blocks and no others. Those that are new read as zeros. If it raises, keep the old ones again."""
        for span in without(self.spans, spans):  # a granule or a page may outlast some of its blocks
            for table in self._tables:
                table[span.start : span.stop].zero_()
        self._memory.synchronize()
        for region, segments in self._regions:
            region.keep(
                joined(range(at + span.start * size, at + span.stop * size) for at, size in segments for span in spans)
            )
        for span in without(spans, self.spans):
            for rows in self._rows:
                rows[span.start : span.stop].zero_()
        self.spans = spans
        self._memory.synchronize()
        if self.side:
            self.side.backing.keep(spans_of(self.side.blocks if spans else 0))

    def vacate(self, blocks: int) -> None:
        """Give all memory back, and prepare for so many blocks. Nothing may use it before a `restore` or a `keep`."""
        self.keep([])
        for region, segments in self._regions:
            region.bare([range(at, at + blocks * size) for at, size in segments])

    def restore(self) -> None:
        """Map what an earlier process has left on the shelf, in place of the first `keep`. Any block may have any
        content then, and the next `keep` zeroes none."""
        assert self._shelf is not None and not self.spans
        self._memory.synchronize()
        self._memory.wipe_fillers()
        for slab, descriptor in self._shelf.slabs():
            self._all_regions[slab.region].restore(slab, descriptor)
        for region in self._all_regions:
            region.finish_restoring()
        for pool in self.with_side():
            pool.spans = [range(pool.most_blocks)]

    def synchronize(self) -> None:
        self._memory.synchronize()

    def zero_all_but(self, kept: Sequence[int], blocks: int) -> None:
        """`kept` may be a tensor on the host, since a cache can have a million blocks."""
        import torch

        is_other = torch.ones(blocks, dtype=torch.bool, device="cpu")
        is_other[torch.as_tensor(kept, dtype=torch.int64, device="cpu")] = False
        self.zero(is_other.nonzero().flatten())

    def zero(self, blocks: Sequence[int]) -> None:
        import torch

        self._memory.synchronize()
        indices = torch.as_tensor(blocks, dtype=torch.int64, device=self._device)
        for rows in self._rows:
            has_whole_words = rows.shape[1] % 8 == rows.storage_offset() % 8 == 0  # those are far quicker to fill
            (rows.view(torch.int64) if has_whole_words else rows).index_fill_(0, indices, 0)
        self._memory.synchronize()

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        import torch

        self._memory.synchronize()
        on_host = torch.tensor([sources, targets], dtype=torch.int64, device="cpu")
        for rows in self._rows:
            try:
                pairs = on_host.to(rows.device)
                for source, target in pairs.split(max(1, MOVED_AT_ONCE_BYTES // rows.shape[1]), dim=1):
                    rows.index_copy_(0, target, rows.index_select(0, source))
            except torch.OutOfMemoryError:  # the scheduler has moved them already
                for source, target in zip(sources, targets, strict=True):
                    rows[target].copy_(rows[source])
