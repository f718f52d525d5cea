"""The memory behind tensors. All views of a storage follow when it is given other memory, wherever they are held."""

from collections.abc import Iterable
from typing import Any

LARGE_BYTES = 64 << 10  # what a loader decides by, such as a layer's scales, is smaller
PIECE_WORDS = 512
EDGE_BYTES = 1 << 20


def can_be_moved() -> bool:
    import torch

    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def view_of(storage: Any, dtype: Any, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> Any:
    import torch

    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, tuple(shape), tuple(strides))


def bytes_of(storage: Any) -> Any:
    import torch

    return view_of(storage, torch.uint8, [storage.nbytes()], [1])


def storage_at(address: int, size_bytes: int, device: Any) -> Any:
    """Return a storage that does not own its memory."""
    import torch

    return torch._C._construct_storage_from_data_pointer(address, device, size_bytes)


def point_at(storage: Any, address: int) -> None:
    """Free the storage's own memory, and have it use what is at that address."""
    storage._swap_data_ptr_(storage_at(address, storage.nbytes(), storage.device))


def give_own_memory(storage: Any) -> None:
    import torch

    storage._swap_data_ptr_(torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage())


def checksums(contents: Iterable[Any], device: Any) -> list[int]:
    """Return 64 bits for each tensor of bytes. Of a large one on another device, only the two ends count."""
    import torch

    sums = [_checksum(content if content.device == device else _edges(content)).to(device) for content in contents]
    return torch.stack(sums).tolist() if sums else []


def _edges(content: Any) -> Any:
    import torch

    return content if len(content) <= 2 * EDGE_BYTES else torch.cat([content[:EDGE_BYTES], content[-EDGE_BYTES:]])


def _checksum(content: Any) -> Any:
    """Sum the words of each piece, which reads the memory once and takes next to none. Then weigh them by place."""
    import torch

    whole_bytes = len(content) - len(content) % (PIECE_WORDS * 8)
    pieces = content[:whole_bytes].view(torch.int64).view(-1, PIECE_WORDS).sum(dim=1)
    terms = torch.cat([pieces, content[whole_bytes:].long()])
    return terms.mul_(torch.arange(1, 2 * len(terms) + 1, 2, device=terms.device)).sum()
