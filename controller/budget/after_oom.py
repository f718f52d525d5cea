"""What a launch asks for after the engine has died for lack of memory while it served. Pure."""

import dataclasses
from collections.abc import Iterator, Mapping

from tidegate.adapters.protocol.messages import Offer
from tidegate.controller.budget.fitting import CHUNK_STEP_TOKENS, BudgetRequest
from tidegate.controller.budget.ledger import chunk_page_tokens
from tidegate.controller.config.units import MIB

MAX_COUNTED_DEATHS = 3
MARGIN_FRACTION, LEAST_MARGIN_BYTES = 0.02, 256 * MIB


def smaller_requests(
    request: BudgetRequest, offers: Mapping[int, Offer], oom_deaths: int, chunk_pinned: bool
) -> Iterator[BudgetRequest]:
    """From the most careful down, since a pinned size or context may leave no room for a margin.

    Each death for lack of memory halves the chunk, and takes a margin from the KV cache.
    """
    if deaths := min(oom_deaths, MAX_COUNTED_DEATHS):
        page = chunk_page_tokens(offer.kv for offer in offers.values())
        least = max(CHUNK_STEP_TOKENS, request.min_chunk_tokens or 0, request.max_chunk_tokens >> deaths)
        chunk_tokens = min(request.max_chunk_tokens, -(-least // page) * page)
        request = request if chunk_pinned else dataclasses.replace(request, max_chunk_tokens=chunk_tokens)
        memory_bytes = min(offer.reading.limit_bytes or offer.reading.total_bytes for offer in offers.values())
        margin_bytes = max(LEAST_MARGIN_BYTES, round(memory_bytes * MARGIN_FRACTION))
        for margins in range(deaths, 0, -1):
            yield dataclasses.replace(request, floor_bytes=request.floor_bytes + margins * margin_bytes)
    yield request
