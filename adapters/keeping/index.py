"""A rank's index of finished blocks. It lies in the cache's own memory, with a row for each block.

A row has an entry, and a checksum of that entry and the block. So nothing needs to be withdrawn before a block is used
again: a row whose block has changed, or that was only half written, no longer holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tidegate.adapters.keeping.checksums import WORD_BYTES, RegionChecksum, odd_weights, piece_bytes
from tidegate.adapters.keeping.entries import ENTRY_BYTES
from tidegate.adapters.resizing.backing import Backing

_ENTRY_WORDS = ENTRY_BYTES // WORD_BYTES


class Listing(NamedTuple):
    entries: dict[int, bytes]  # by block
    changed: list[int]  # the blocks whose rows no longer hold


def can_index(backing: Backing) -> bool:
    return all(piece_bytes(segments) >= WORD_BYTES for _, segments in backing.tensors)


class Index:
    """Make it once the backing has all of the engine's tensors."""

    def __init__(self, backing: Backing) -> None:
        import torch

        self._checksums = [RegionChecksum(*tensor, f"region {number}") for number, tensor in enumerate(backing.tensors)]
        self._backing = backing
        self._rows = backing.add_table(ENTRY_BYTES + WORD_BYTES).view(torch.int64)
        self._entry_weights = odd_weights(_ENTRY_WORDS, "entries", self._rows.device)

    def publish(self, blocks: Sequence[int], entries: bytes) -> None:
        """Queue this behind the steps so far. `entries` has a packed one for each block."""
        import torch

        with torch.inference_mode():
            words = torch.frombuffer(bytearray(entries), dtype=torch.int64).view(len(blocks), _ENTRY_WORDS)
            on_host = torch.cat([torch.tensor(blocks, device="cpu")[:, None], words], dim=1)
            if self._rows.is_cuda:
                on_host = on_host.pin_memory()
            on_device = on_host.to(self._rows.device, non_blocking=True)
            indices, words = on_device[:, 0], on_device[:, 1:]
            self._rows.index_copy_(0, indices, torch.cat([words, self._checksum(indices, words)[:, None]], dim=1))

    def withdraw_all_but(self, blocks: Sequence[int]) -> None:
        import torch

        with torch.inference_mode():
            indices = torch.tensor(blocks, dtype=torch.int64, device=self._rows.device)
            staying = self._rows.index_select(0, indices)
            for span in self._backing.spans:
                self._rows[span.start : span.stop].zero_()
            self._rows.index_copy_(0, indices, staying)
        self._backing.synchronize()

    def read(self) -> Listing:
        """Check every row against its block."""
        import torch

        with torch.inference_mode():
            indices = self._rows.any(dim=1).nonzero().flatten()
            if not len(indices):
                return Listing({}, [])
            rows = self._rows.index_select(0, indices)
            holds = self._checksum(indices, rows[:, :-1]) == rows[:, -1]
            entries = rows[holds, :-1].cpu().numpy()
            sound = {block: entry.tobytes() for block, entry in zip(indices[holds].tolist(), entries, strict=True)}
            return Listing(sound, indices[~holds].tolist())

    def _checksum(self, blocks: Any, entries: Any) -> Any:
        total = (entries * self._entry_weights).sum(dim=1)
        for checksum in self._checksums:
            total += checksum.of(blocks)
        return total
