"""The shapes that a probe or a rehearsal may run, and how long they take. Pure."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tidegate.adapters.protocol.messages import Measurement, ProbeShape, Probing, Reach

SMALLEST_CHUNK_TOKENS = 256
SMALLEST_LOGPROBS_TOKENS = 32  # their cost goes with the chunk alone
STRIDE = 4  # from one prefix or width to the next
ROUND_S = 0.05  # to agree on a shape
LEAST_COMPILE_S = 0.3


def common_reach(probings: Mapping[int, Probing]) -> Reach:
    reaches = [probing.reach for probing in probings.values()]
    context_tokens, requests = min(r.context_tokens for r in reaches), min(r.requests for r in reaches)
    return dataclasses.replace(reaches[0], context_tokens=context_tokens, requests=requests)


def slowest(probings: Mapping[int, Probing]) -> list[Measurement]:
    """Each step so far, as the rank that took longest measured it."""
    steps = zip(*(probing.measured for probing in probings.values()), strict=True)
    return [max(by_rank, key=lambda measurement: measurement.seconds) for by_rank in steps]


def chunks(largest_tokens: int, reach: Reach) -> list[int]:
    """From the smallest up. Several prompts can fill a chunk that is longer than the context."""
    found = [max(1, min(largest_tokens, (reach.context_tokens - 1) * reach.requests))]
    while found[0] > SMALLEST_CHUNK_TOKENS:
        found.insert(0, found[0] // 2)
    return found


def prefixes(chunk_tokens: int, reach: Reach) -> list[int]:
    page = reach.page_tokens
    top = (reach.context_tokens - chunk_tokens - 1) // page * page
    whole_pages = (-(-SMALLEST_CHUNK_TOKENS * STRIDE**step // page) * page for step in itertools.count())
    # A last step that is much shorter than the one before would give a slope made of noise.
    return sorted({0, max(0, top), *itertools.takewhile(lambda prefix: prefix * 1.2 < top, whole_pages)})


def in_company(chunk_tokens: int, step_tokens: int, reach: Reach) -> Iterator[list[ProbeShape]]:
    """Series that rise: sampling, decoding, prompts that share the chunk, decoding beside it, and prompt logprobs."""
    yield [ProbeShape(count, 0, count) for count in _widths(min(reach.requests, step_tokens), 3)]
    if reach.decode_tokens:
        longest = prefixes(SMALLEST_CHUNK_TOKENS, reach)[-1]
        yield [ProbeShape(0, longest, decodes=count) for count in _widths(reach.requests, 3)]
    yield [ProbeShape(chunk_tokens, 0, count) for count in _widths(min(reach.requests, chunk_tokens // 2))]
    alone_tokens = min(chunk_tokens, reach.context_tokens - 1)
    if reach.mixes:
        left = ((count, step_tokens - count * reach.decode_tokens) for count in _widths(reach.requests - 1))
        yield [ProbeShape(min(alone_tokens, tokens), 0, decodes=count) for count, tokens in left if tokens > 1]
    if reach.logprobs:
        sizes = {min(alone_tokens, size) for size in (SMALLEST_LOGPROBS_TOKENS, *chunks(chunk_tokens, reach))}
        yield [ProbeShape(size, 0, logprobs=True) for size in sorted(sizes)]


def _widths(most: int, *more: int) -> list[int]:
    """A short first stride tells a cost that any batch has from one that grows with it."""
    rising = itertools.takewhile(lambda count: count < most, (2 * STRIDE**step for step in itertools.count()))
    return sorted({*rising, most, *(count for count in more if count < most)} - {0, 1})


def includes(shape: ProbeShape, other: ProbeShape) -> bool:
    """Whether it is at least as large in every way."""
    return all(ours >= theirs for ours, theirs in zip(*map(dataclasses.astuple, (shape, other)), strict=True))


def to_repeat(history: Sequence[Measurement]) -> ProbeShape | None:
    """The last step, if it seems to have compiled kernels: tuning them takes memory that no later step does."""
    *earlier, last = history
    if last.error or any(m.shape == last.shape for m in earlier):
        return None
    return last.shape if not earlier or last.seconds > max(LEAST_COMPILE_S, 2 * seconds(earlier, last.shape)) else None


def seconds(history: Iterable[Measurement], shape: ProbeShape) -> float:
    """At most, going by any other step in proportion."""

    def sizes(own: ProbeShape) -> tuple[int, int]:
        return own.chunk_tokens + own.decodes, own.chunk_tokens + own.decodes + own.prefix_tokens

    def scaled(m: Measurement) -> float:
        wider, longer = (max(1, ours / theirs) for ours, theirs in zip(sizes(shape), sizes(m.shape), strict=True))
        return m.seconds * wider * longer

    return min((scaled(m) for m in history if not m.error), default=0)
