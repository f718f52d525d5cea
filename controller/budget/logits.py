"""Choose the budget for a tile of an indexer's logits. Pure."""

import math

from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.config.units import MIB

LOGIT_BYTES = 4.25  # a float, and its part of the operands beside a tile
BUSY_ROWS = 1024  # a tile of fewer leaves a large GPU's cores idle: 256 MiB is free at 128K tokens and slow at 1M
SMALLEST_LOGITS_BYTES = 256 * MIB  # below this, even a streaming indexer slows down
LOGITS_SHARE = 1 / 16  # of the free memory, where the KV cache comes first


def logits_budget(
    engine_bytes: int, request: BudgetRequest, context_tokens: int, free_bytes: int, streams: bool
) -> int:
    """Allow for a whole chunk, since every cut costs time, but for no more than half of what the weights have left.

    The KV cache comes first if the context is open, or if the indexer streams and so is as fast in a small budget.
    """
    wanted_bytes = request.max_chunk_tokens * LOGIT_BYTES * context_tokens
    if streams or not request.context_tokens:
        busy_bytes = 0 if streams else BUSY_ROWS * LOGIT_BYTES * context_tokens
        wanted_bytes = min(wanted_bytes, max(busy_bytes, free_bytes * LOGITS_SHARE))
    size_bytes = min(engine_bytes, max(SMALLEST_LOGITS_BYTES, wanted_bytes), max(MIB, free_bytes // 2))
    return math.ceil(size_bytes / MIB) * MIB
