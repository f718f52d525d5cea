"""Whether an error means that the rank ran out of memory."""

import errno
import re

from tidegate.adapters.domain.readings import Reading

EMPTY_BYTES = 64 << 20  # with less, a library cannot make the workspace that it needs on first use
# PyTorch has a class only for its own GPU allocator. Libraries and its CPU allocator raise a RuntimeError.
_WORDS = re.compile(r"OutOfMemory|out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc", re.I)
_DENIED = re.compile(r"Tried to allocate (\d+(?:\.\d+)?) ([KMG])iB")


def says_out_of_memory(text: str) -> bool:
    return _WORDS.search(text) is not None


def denied_bytes(text: str) -> int:
    """Return the largest allocation that PyTorch says it could not make on a GPU, or 0 if it names none."""
    sizes = (float(number) * 1024 ** " KMG".index(unit) for number, unit in _DENIED.findall(text))
    return round(max(sizes, default=0))


def obtainable_bytes(reading: Reading) -> int:
    """Return the usable memory with a GPU allocator's cache. Much of a CPU's resident set cannot be had back."""
    on_gpu = reading.source == "cuda" or reading.free_bytes is not None
    if on_gpu:
        return reading.usable_bytes + reading.reserved_bytes - reading.allocated_bytes
    return reading.usable_bytes


def is_out_of_memory(error: BaseException, reading: Reading | None = None) -> bool:
    """Go by the error, by any that led to it, or by whether nothing was left when it was raised."""
    if reading is not None and obtainable_bytes(reading) < EMPTY_BYTES:
        return True
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return any(map(_names_memory, chain))


def _names_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return says_out_of_memory(f"{type(error).__name__}: {error}")
