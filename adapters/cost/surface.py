"""An upper estimate of a step's cost between and beyond the shapes that were measured.

Engines cap some buffers and switch kernels at some lengths, so the cost may bend either way or jump. A longer prefix is
taken to cost no less. A larger chunk may: attention kernels split a small one over the GPU, with scratch for each part.
"""

import bisect
import itertools
import math
from collections.abc import Mapping

_SAME_SLOPE = 0.9
_SAME_RATE = 0.02
_SAME_LENGTH = 1.2
_JUMP = 8  # a slope that is so much steeper than the one before is a jump, which may lie anywhere
KEPT_COLUMNS = 32
NOISE_BYTES = 32 << 20  # a difference below this is no evidence of anything


class Curve:
    """Cost along one axis."""

    def __init__(self, points: Mapping[int, float]) -> None:
        self.xs = sorted(points)
        self._ys = [points[self.xs[0]]]
        self._slopes: list[float] = []
        for before, x in itertools.pairwise(self.xs):
            self._ys.append(max(self._ys[-1], points[x]))
            self._slopes.append((self._ys[-1] - self._ys[-2]) / (x - before))

    def at(self, x: int) -> float:
        if x > self.xs[-1]:
            return self._beyond(x)
        right = bisect.bisect_left(self.xs, x)
        if right == 0 or self.xs[right] == x:
            return self._ys[right]
        chord, from_left, from_right = self._lines(right - 1, x)
        # A curve that bends down lies under both neighbouring lines. One that bends up lies under the chord, and
        # one that jumps lies under the line from the right.
        bends_down = right == 1 or self._slopes[right - 2] >= _SAME_SLOPE * self._slopes[right - 1]
        return max(chord, min(from_left, from_right) if bends_down else from_right)

    def at_least(self, x: int) -> float:
        return self._ys[index - 1] if (index := bisect.bisect_right(self.xs, x)) else 0

    @property
    def levels_off(self) -> bool:
        """Whether it has risen, as a buffer does with its length, and then all but stopped."""
        return (
            len(self._slopes) > 2 and min(self._slopes[-3:-1]) > 0 and 4 * self._slopes[-1] < max(self._slopes[-3:-1])
        )

    def doubt(self, left: int) -> float:
        """How far off `at` may be halfway from that point to the next, as a fraction."""
        middle = (self.xs[left] + self.xs[left + 1]) // 2
        chord, *sides = self._lines(left, middle)
        upper = self.at(middle)
        straight = any(abs(side - chord) <= 0.02 * chord for side in sides)
        return (upper - (chord if straight else min(chord, *sides))) / max(upper, NOISE_BYTES)

    def _lines(self, left: int, x: int) -> tuple[float, float, float]:
        """At `x`: the chord, and the neighbouring segments drawn on. All within the two ends."""
        (x0, x1), (y0, y1), slope = self.xs[left : left + 2], self._ys[left : left + 2], self._slopes[left]
        before = self._slopes[left - 1] if left else math.inf
        last = left + 1 == len(self._slopes)
        after = (before if slope / _JUMP < before < slope else 0) if last else self._slopes[left + 1]
        return y0 + slope * (x - x0), min(y1, y0 + before * (x - x0)), max(y0, y1 - after * (x1 - x))

    def _beyond(self, x: int) -> float:
        if not self._slopes:
            return self._ys[-1]
        straight = self._ys[-1] + self._slopes[-1] * (x - self.xs[-1])
        rise = self._ys[-1] - self._ys[-2]
        if len(self._slopes) < 2 or rise < max(NOISE_BYTES, self._ys[-1] / 4):
            return straight
        if self._slopes[-2] >= _SAME_SLOPE * self._slopes[-1]:
            return straight
        bend = (self._slopes[-1] - self._slopes[-2]) / (self.xs[-1] - self.xs[-3])
        return straight + bend * (x - self.xs[-1]) * (x - self.xs[-2])


class Column:
    """Cost by chunk at one prefix: rising stretches, with a drop somewhere between each and the next."""

    def __init__(self, points: Mapping[int, float]) -> None:
        stretches: list[dict[int, float]] = [{}]
        for chunk, cost in sorted(points.items()):
            if cost < max(stretches[-1].values(), default=0) - NOISE_BYTES:
                stretches.append({})
            stretches[-1][chunk] = cost
        self.stretches = [Curve(stretch) for stretch in stretches]
        self.edges = [stretch.xs[0] - 1 for stretch in self.stretches[1:]]  # the largest that may be before each drop

    def at(self, chunk_tokens: int) -> float:
        index = max(0, bisect.bisect_right(self.stretches, chunk_tokens, key=lambda curve: curve.xs[0]) - 1)
        curve = self.stretches[index]
        if chunk_tokens > curve.xs[-1] and len(curve.xs) < 3:  # too few points to tell a slope
            return Curve({0: 0, **{x: curve.at(x) for x in curve.xs}}).at(chunk_tokens)
        if 0 < (right := bisect.bisect_left(curve.xs, chunk_tokens)) < len(curve.xs):
            low, high = (curve.at(x) / x for x in curve.xs[right - 1 : right + 1])
            if math.isclose(low, high, rel_tol=_SAME_RATE):  # the same for each token at both ends
                return min(curve.at(chunk_tokens), max(low, high) * chunk_tokens)
        return curve.at(chunk_tokens)


class Surface:
    """Cost by chunk and prefix. A row is one chunk size; it starts at prefix 0."""

    def __init__(self, points: Mapping[tuple[int, int], float]) -> None:
        rows: dict[int, dict[int, float]] = {}
        for (chunk, prefix), cost in points.items():
            rows.setdefault(chunk, {})[prefix] = cost
        self._chunks = sorted(rows)
        self.rows = {chunk: Curve(rows[chunk]) for chunk in self._chunks}
        self._columns: dict[int, Column] = {}

    def at(self, chunk_tokens: int, prefix_tokens: int) -> float:
        """Quick for a chunk that was measured this far, which is what a long prompt asks at every step."""
        if (row := self.rows.get(chunk_tokens)) and prefix_tokens <= row.xs[-1]:
            return row.at(prefix_tokens)
        return self.column(prefix_tokens).at(chunk_tokens)

    def column(self, prefix_tokens: int) -> Column:
        if prefix_tokens not in self._columns:
            if len(self._columns) >= KEPT_COLUMNS:
                self._columns.clear()
            self._columns[prefix_tokens] = self._cut(prefix_tokens)
        return self._columns[prefix_tokens]

    def _cut(self, prefix_tokens: int) -> Column:
        """A row that ends short of this prefix is left out if a larger chunk's does not."""
        reaching = [chunk for chunk in self._chunks if self.rows[chunk].xs[-1] + chunk >= prefix_tokens]
        return Column(
            {
                chunk: self._row_at(index, prefix_tokens)
                for index, chunk in enumerate(self._chunks)
                if chunk in reaching or not reaching or chunk > reaching[-1]
            }
        )

    def scaled(self, chunk_tokens: int, prefix_tokens: int) -> float:
        """What follows from smaller chunks that have run to the same length: a token costs a larger one no more."""
        length = chunk_tokens + prefix_tokens
        return min(
            (
                row.at(min(row.xs[-1], length - chunk)) * chunk_tokens / chunk * max(1, length / (row.xs[-1] + chunk))
                for chunk, row in self.rows.items()
                if chunk <= chunk_tokens and (row.xs[-1] + chunk) * _SAME_LENGTH >= length
            ),
            default=math.inf,
        )

    def at_least(self, chunk_tokens: int, prefix_tokens: int) -> float:
        """The cost of the largest measured shape that is no larger."""
        chunks = self._chunks[: bisect.bisect_right(self._chunks, chunk_tokens)]
        return max((self.rows[chunk].at_least(prefix_tokens) for chunk in chunks[-2:]), default=0)

    def covers(self, chunk_tokens: int, prefix_tokens: int, slack_tokens: int = 0) -> bool:
        """Whether a shape at least as large was measured, give or take one chunk of prefix."""
        return any(
            chunk >= chunk_tokens and row.xs[-1] + chunk + slack_tokens >= prefix_tokens
            for chunk, row in self.rows.items()
        )

    def _row_at(self, index: int, prefix_tokens: int) -> float:
        """Past its end, a row grows as the smaller chunks that went further suggest."""
        chunk = self._chunks[index]
        row = self.rows[chunk]
        if prefix_tokens <= (end := row.xs[-1]):
            return row.at(prefix_tokens)
        if not (further := [smaller for smaller in self._chunks[:index] if self.rows[smaller].xs[-1] > end * 1.2]):
            return row.at(prefix_tokens)
        growth = {smaller: self.rows[smaller].at(prefix_tokens) - self.rows[smaller].at(end) for smaller in further}
        grown = max(row.at(prefix_tokens), row.at(end) + Curve({0: 0, **growth}).at(chunk))
        # Where the cost jumps with the length, a large chunk has had its jump at a shorter prefix than a small one.
        return max(row.at(end), min(grown, self.scaled(chunk, prefix_tokens)))
