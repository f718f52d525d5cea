"""The running top k of each row, over scores that come a window at a time."""

from typing import Any

import torch

from tidegate.adapters.sglang.indexer import kernels
from tidegate.adapters.sglang.indexer.kernels import Vectors
from tidegate.adapters.sglang.indexer.tiling import round_up

SLOT_BYTES = 8  # for each of the k: a score and an id
MERGE_BYTES = 12  # a pick, and the score and the id that it takes


class Shortlist:
    """A row's best k lie among the best k of its windows. Those pile up, and the same top-k kernel merges the pile."""

    def __init__(self, selector: Any, rows: int, k: int, slots: int, device: torch.device) -> None:
        self._selector = selector
        self._k = k
        self._slots = slots
        ids = torch.empty((rows, round_up(slots * k, 4)), dtype=torch.int32, device=device)  # rows on 16 bytes
        self._pile = torch.empty_like(ids, dtype=torch.float32), ids
        self._picks = ids.new_empty((rows, k))
        self._counts = self._zeros = ids.new_zeros(rows)
        self._used_slots = 0

    def add(self, scores: torch.Tensor, lens: torch.Tensor, first: int) -> None:
        """Add each row's first `lens` scores, whose ids count from `first`."""
        if self._used_slots == self._slots:
            for piled, best in zip(self._pile, self.best(), strict=True):
                piled[:, : self._k] = best
            self._used_slots = 1
        self._selector.ragged(scores, lens, out=self._picks, offsets=self._zeros)
        self._counts = kernels.append(scores, lens, self._picks, first, self._pile, self._counts)
        self._used_slots += 1

    def best(self) -> Vectors:
        """Scores and ids, with -inf and -1 at the end of a row that has fewer than k. Such a row is in order."""
        # The top-k kernel reads its lengths before it waits for the kernel ahead of it, which must not write them.
        counts = self._counts
        self._counts = self._counts.clamp_max(self._k)
        self._selector.ragged(self._pile[0], counts, out=self._picks, offsets=self._zeros)
        return kernels.take(self._pile, self._picks)
