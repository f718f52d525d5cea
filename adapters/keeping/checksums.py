"""Checksums of a cache's blocks, computed on its device. Nothing here waits for the device."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

from tidegate.adapters.resizing.backing import Backing, Segment

WORD_BYTES = 8
MOST_PIECE_BYTES = 4096
GATHERED_BYTES = 16 << 20  # at once, or else one block
MOST_GATHERINGS = 512  # for a whole cache on a GPU, whose launches would otherwise take longer than its reads


def odd_weights(count: int, seed: str, device: Any) -> Any:
    """Return the same 64-bit numbers in every process. No change of a word is lost in a product with an odd one."""
    import torch

    words = torch.frombuffer(bytearray(random.Random(seed).randbytes(count * WORD_BYTES)), dtype=torch.int64)
    return (words | 1).to(device)


def piece_bytes(segments: Iterable[Segment]) -> int:
    return math.gcd(MOST_PIECE_BYTES, *(size for segment in segments for size in segment))


def has_whole_words(backing: Backing) -> bool:
    return piece_bytes(segment for _, segments in backing.tensors for segment in segments) >= WORD_BYTES


class Checksum:
    """A block's checksum is the sum of its words modulo 2**64, each with a weight for its place.

    The memory is read as rows of one size, so that a single call gathers the block's pieces from all layers.
    """

    def __init__(self, whole: Any, segments: Sequence[Segment]) -> None:
        import torch

        size = piece_bytes(segments)
        self._pieces = whole[: len(whole) // size * size].view(torch.int64).view(-1, size // WORD_BYTES)
        of_first_block = [
            ((offset_bytes + start) // size, block_bytes // size)
            for offset_bytes, block_bytes in segments
            for start in range(0, block_bytes, size)
        ]
        self._first_rows, self._row_steps = torch.tensor(of_first_block, device=whole.device).T.contiguous()
        self._word_weights = odd_weights(size // WORD_BYTES, "words", whole.device)
        self._piece_weights = odd_weights(len(of_first_block), "pieces", whole.device)
        self._blocks_at_once = max(1, GATHERED_BYTES // (len(of_first_block) * size))

    def of(self, blocks: Any) -> Any:
        import torch

        at_once = max(self._blocks_at_once, len(blocks) // MOST_GATHERINGS if blocks.is_cuda else 0)
        return torch.cat([self._of_few(few) for few in blocks.split(at_once)])

    def _of_few(self, blocks: Any) -> Any:
        rows = (blocks[:, None] * self._row_steps).add_(self._first_rows)
        by_piece = self._pieces.index_select(0, rows.view(-1)).mul_(self._word_weights).sum(dim=1)
        return by_piece.view_as(rows).mul_(self._piece_weights).sum(dim=1)
