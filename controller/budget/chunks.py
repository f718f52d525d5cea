"""The short, fixed list of chunk sizes. The probe runs each, so the boot has compiled its kernels. Pure."""

import itertools

from tidegate.adapters.memory.table import CLEAR_DIFFERENCE

SMALLEST_CHUNK_TOKENS = 256  # below this, prefill slows down much and saves little


def halves(launch_tokens: int, page_tokens: int = 1) -> list[int]:
    """Return the launch size and its halves in whole pages, from the largest down."""
    sizes = [launch_tokens]
    while sizes[-1] > max(SMALLEST_CHUNK_TOKENS, page_tokens):
        sizes.append(_in_pages(max(SMALLEST_CHUNK_TOKENS, sizes[-1] // 2), page_tokens))
        if sizes[-1] == sizes[-2]:
            return sizes[:-1]
    return sizes


def fine_sizes(launch_tokens: int, page_tokens: int = 1) -> list[int]:
    """Return sizes between the three largest halves, so that a shortage does not cost half of the chunk.

    The first is only just clearly smaller than the launch size. The probe runs them if memory is tight.
    """
    middles = ((larger + smaller) // 2 for larger, smaller in itertools.pairwise(halves(launch_tokens)))
    sizes = (int(launch_tokens * (1 - CLEAR_DIFFERENCE)), *itertools.islice(middles, 2))
    in_pages = (_in_pages(size, page_tokens) for size in sizes)
    return [size for size in in_pages if SMALLEST_CHUNK_TOKENS < size < launch_tokens]


def chunk_sizes(launch_tokens: int, page_tokens: int, least_tokens: int, measured: list[int]) -> list[int]:
    """Return the sizes that a deployment may use, from the largest down. A stated minimum is one of them."""
    least_tokens = min(launch_tokens, -(-least_tokens // page_tokens) * page_tokens)
    fine = (size for size in fine_sizes(launch_tokens, page_tokens) if size in measured)
    return sorted({max(size, least_tokens) for size in (*halves(launch_tokens, page_tokens), *fine)}, reverse=True)


def _in_pages(tokens: int, page_tokens: int) -> int:
    return max(1, tokens // page_tokens) * page_tokens
