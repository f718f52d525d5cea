"""A rank's index of finished blocks. It lies in the cache's own memory, with a row for each block.

A row has an entry, and a checksum of that entry and the block. So nothing needs to be withdrawn before a block is used
again: a row whose block has changed, or that was only half written, no longer holds. What an entry's words mean is up
to the engine's package.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tidegate.adapters.keeping.checksums import WORD_BYTES, Checksum, odd_weights
from tidegate.adapters.resizing.backing import Backing


class Listing(NamedTuple):
    """Tensors on the host."""

    blocks: Any
    entries: Any  # a row of words for each of those
    changed: Any  # the blocks whose rows no longer hold


class Index:
    """Make it once the backing has all of the engine's tensors."""

    def __init__(self, backing: Backing, entry_words: int) -> None:
        import torch

        self._backing, self._of_blocks = backing, Checksum(*backing.whole())
        self._rows = backing.add_table((entry_words + 1) * WORD_BYTES).view(torch.int64)
        self._entry_weights = odd_weights(entry_words, "entries", self._rows.device)

    def warm_up(self) -> None:
        """A GPU loads a kernel on its first use, which would delay a step."""
        import torch

        first = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.publish(first, first.new_zeros(1, len(self._entry_weights)))
        self.withdraw_all_but([])

    def publish(self, blocks: Any, entries: Any) -> None:
        """Queue this behind the steps so far."""
        import torch

        with torch.inference_mode():
            blocks, entries = self._on_device(blocks), self._on_device(entries)
            self._rows.index_copy_(0, blocks, torch.cat([entries, self._checksum(blocks, entries)[:, None]], dim=1))

    def withdraw_all_but(self, blocks: Sequence[int]) -> None:
        import torch

        self._backing.synchronize()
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
            blocks = self._rows[:, -1].nonzero().flatten()
            rows = self._rows.index_select(0, blocks)
            holds = self._checksum(blocks, rows[:, :-1]) == rows[:, -1]
            return Listing(blocks[holds].cpu(), rows[holds, :-1].cpu(), blocks[~holds].cpu())

    def _on_device(self, words: Any) -> Any:
        """Only a copy from pinned memory does not wait."""
        is_upload = self._rows.is_cuda and not words.is_cuda
        return words.pin_memory().to(self._rows.device, non_blocking=True) if is_upload else words

    def _checksum(self, blocks: Any, entries: Any) -> Any:
        return (entries * self._entry_weights).sum(dim=1) + self._of_blocks.of(blocks)
