"""The host's memory behind a KV cache: addresses for the largest size, and pages only for the present one."""

import bisect
import contextlib
import mmap
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tidegate.adapters.resizing.spans import without

MOVED_AT_ONCE_BYTES = 8 << 20


class Segment(NamedTuple):
    """A part of a tensor that has a row for each block."""

    offset_bytes: int
    block_bytes: int


class _Mapped(NamedTuple):
    memory: mmap.mmap
    segment: Segment
    rows: Any


def why_no_reserve() -> str:
    """On some hosts, addresses cost as much as memory."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return "`ulimit -v` leaves no addresses to reserve"
    if (policy := Path("/proc/sys/vm/overcommit_memory")).exists() and policy.read_text().strip() == "2":
        return "vm.overcommit_memory=2 leaves no addresses to reserve"
    return ""


class Backing:
    def __init__(self, most_blocks: int) -> None:
        self.most_blocks = most_blocks
        self._mapped: list[_Mapped] = []
        self._spans: Sequence[range] = ()

    @property
    def block_bytes(self) -> int:
        return sum(own.segment.block_bytes for own in self._mapped)

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._spans)) * self.block_bytes

    def in_place_of_zeros(
        self, segments_of: Callable[[Any], Sequence[Segment]]
    ) -> contextlib.AbstractContextManager[Any]:
        """Meanwhile it gives the memory for each `torch.zeros` in whose tensor `segments_of` finds any."""
        import torch

        reserve = self._reserve

        class Interception(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if function is torch.zeros:
                    wanted = function(*args, **{**(kwargs or {}), "device": "meta", "pin_memory": False})
                    if segments := segments_of(wanted):
                        return reserve(wanted, segments)
                return function(*args, **(kwargs or {}))

        return Interception()

    def keep(self, spans: Sequence[range]) -> None:
        """Back these blocks and no others. Those that are new read as zeros."""
        new, given_up = without(spans, self._spans), [span.start for span in without(self._spans, spans)]
        self._spans = spans
        for gap in without([range(self.most_blocks)], spans):  # whole, or pages that two blocks share would stay
            if bisect.bisect_left(given_up, gap.start) < bisect.bisect_left(given_up, gap.stop):
                self._release(gap)
        for span in new:
            for own in self._mapped:
                own.rows[span.start : span.stop].zero_()

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        import torch

        pairs = torch.tensor([sources, targets], dtype=torch.int64)
        for own in self._mapped:
            for source, target in pairs.split(max(1, MOVED_AT_ONCE_BYTES // own.segment.block_bytes), dim=1):
                own.rows.index_copy_(0, target, own.rows.index_select(0, source))

    def _reserve(self, wanted: Any, segments: Sequence[Segment]) -> Any:
        import torch

        memory = mmap.mmap(-1, wanted.nbytes, flags=mmap.MAP_PRIVATE)
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        for segment in segments:
            rows = whole.narrow(0, segment.offset_bytes, self.most_blocks * segment.block_bytes)
            self._mapped.append(_Mapped(memory, segment, rows.view(self.most_blocks, -1)))
        return whole.view(wanted.dtype).view(wanted.shape)

    def _release(self, span: range) -> None:
        for memory, (offset_bytes, block_bytes), _ in self._mapped:
            first = -(-(offset_bytes + span.start * block_bytes) // mmap.PAGESIZE)
            if (pages := (offset_bytes + span.stop * block_bytes) // mmap.PAGESIZE - first) > 0:
                memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, pages * mmap.PAGESIZE)
