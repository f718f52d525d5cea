"""What real steps have taken: one measurement for each small range of shapes, so that the log stays short."""

import dataclasses
import math
from collections.abc import Iterable

from tidegate.adapters.protocol.messages import Measurement, ProbeShape

MAX_CELLS = 400
CHUNK_CELLS, LENGTH_CELLS = 8, 4  # to a doubling
SAME_SIZE = 0.97
# A peak may have been a one-off, such as a kernel's autotuning. So many clearly lower ones in a row replace it.
OUTVOTED_BY, CLEARLY_LOWER = 3, 0.9

Cell = tuple[int, ...]


class StepLog:
    def __init__(self, steps: Iterable[Measurement] = ()) -> None:
        self.version = 0
        self._cells: dict[Cell, Measurement] = {}
        self._lower: dict[Cell, list[int]] = {}
        for step in steps:
            self.add(step, outvotes=False)
        self.version = 0

    @property
    def steps(self) -> tuple[Measurement, ...]:
        return tuple(self._cells.values())

    def knows(self, shape: ProbeShape) -> bool:
        return _cell(shape) in self._cells

    def add(self, step: Measurement, outvotes: bool = True) -> None:
        """The version rises if the step has told anything new."""
        cell = _cell(step.shape)
        known = self._cells.pop(cell, None)
        self._cells[cell] = step if known is None else self._merged(cell, known, step, outvotes)
        self.version += self._cells[cell] != known
        if len(self._cells) > MAX_CELLS:
            del self._cells[unused := next(iter(self._cells))]
            self._lower.pop(unused, None)

    def _merged(self, cell: Cell, known: Measurement, step: Measurement, outvotes: bool) -> Measurement:
        old, new = known.shape, step.shape
        if new.workspace_percent:  # it tells only what the allocator took
            return step if step.reserved_bytes * SAME_SIZE > known.reserved_bytes else known
        prefix_tokens, live_bytes = max(old.prefix_tokens, new.prefix_tokens), known.live_bytes
        if step.live_bytes * SAME_SIZE > live_bytes or (step.live_bytes > live_bytes and new != old):
            self._lower.pop(cell, None)
            return dataclasses.replace(step, shape=dataclasses.replace(new, prefix_tokens=prefix_tokens))
        if not all(ours >= theirs * SAME_SIZE for ours, theirs in zip(_sizes(new), _sizes(old), strict=True)):
            return known
        if step.live_bytes > live_bytes * CLEARLY_LOWER:
            self._lower.pop(cell, None)
        elif outvotes:
            self._lower.setdefault(cell, []).append(step.live_bytes)
            if len(self._lower[cell]) == OUTVOTED_BY:
                live_bytes = max(self._lower.pop(cell))
        return Measurement(dataclasses.replace(old, prefix_tokens=prefix_tokens), live_bytes, live_bytes, 0)


def merged(*logs: Iterable[Measurement]) -> tuple[Measurement, ...]:
    """The most that any of them has for each shape."""
    return StepLog(step for log in logs for step in log if not step.error).steps


def _sizes(shape: ProbeShape) -> tuple[int, ...]:
    return shape.chunk_tokens, shape.chunk_tokens + shape.prefix_tokens, shape.requests + shape.decodes


def chunk_cell(chunk_tokens: int) -> int:
    return round(math.log2(chunk_tokens) * CHUNK_CELLS)


def _cell(shape: ProbeShape) -> Cell:
    chunk, length, width = (max(1, size) for size in _sizes(shape))
    return (
        chunk_cell(chunk),
        round(math.log2(length) * LENGTH_CELLS),
        shape.requests.bit_length(),
        (width.bit_length() + 1) // 2 if shape.decodes else 0,
        shape.logits_bytes,
        shape.logprobs,
        shape.images,
        bool(shape.workspace_percent),
    )
