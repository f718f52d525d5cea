"""Sets of a cache's blocks, as sorted ranges that do not touch. Pure."""

from collections.abc import Iterable, Sequence


def spans_of(blocks: int, beyond: Iterable[int] = ()) -> list[range]:
    """The first so many blocks, and some after them."""
    spans = [range(blocks)]
    for block in sorted(beyond):
        start = spans.pop().start if spans[-1].stop == block else block
        spans.append(range(start, block + 1))
    return spans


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
