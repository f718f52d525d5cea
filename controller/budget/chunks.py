"""The short, fixed list of chunk sizes. The probe runs each, so the boot has compiled its kernels. Pure."""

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
    """Return the sizes between the launch size and its half, so that a small shortage does not cost half of the chunk.

    The first is only just clearly smaller, and each next cut is twice as deep. The probe runs them if memory is tight.
    """
    sizes, cut_share = [], CLEAR_DIFFERENCE
    while cut_share < 1 / 2:
        sizes.append(_in_pages(int(launch_tokens * (1 - cut_share)), page_tokens))
        cut_share *= 2
    return [size for size in sizes if SMALLEST_CHUNK_TOKENS < size < launch_tokens]


def chunk_sizes(launch_tokens: int, page_tokens: int, least_tokens: int, measured: list[int]) -> list[int]:
    """Return the sizes that a deployment may use, from the largest down. A stated minimum is one of them."""
    least_tokens = min(launch_tokens, -(-least_tokens // page_tokens) * page_tokens)
    fine = (size for size in fine_sizes(launch_tokens, page_tokens) if size in measured)
    return sorted({max(size, least_tokens) for size in (*halves(launch_tokens, page_tokens), *fine)}, reverse=True)


def _in_pages(tokens: int, page_tokens: int) -> int:
    return max(1, tokens // page_tokens) * page_tokens
