"""Sets of a cache's blocks, as sorted ranges that do not touch. Pure."""

from collections.abc import Iterable, Sequence


def spans_of(blocks: int, beyond: Iterable[int] = ()) -> list[range]:
    """Return the first so many blocks, and some after them."""
    return joined([range(blocks), *(range(block, block + 1) for block in beyond)])


def joined(spans: Iterable[range]) -> list[range]:
    """Join ranges that come in any order, which may touch or overlap."""
    runs: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if runs and span.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, span.stop))
        else:
            runs.append(span)
    return runs


def without(spans: Sequence[range], others: Sequence[range]) -> list[range]:
    left, index = [], 0
    for span in spans:
        start = span.start
        while index < len(others) and (other := others[index]).start < span.stop:
            left.append(range(start, other.start))
            start = max(start, other.stop)
            if other.stop > span.stop:
                break
            index += 1
        left.append(range(start, span.stop))
    return [span for span in left if span]
