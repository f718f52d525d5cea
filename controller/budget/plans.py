"""Answer "would this fit?" from a boot's report."""

import dataclasses

from tidegate.adapters.protocol.messages import Offer
from tidegate.controller.budget.agreement import agree, state_blocks
from tidegate.controller.budget.fitting import Budget, BudgetRequest
from tidegate.controller.budget.precautions import too_few_blocks
from tidegate.controller.budget.reports import Report
from tidegate.controller.errors import Refusal


def plan(report: Report, request: BudgetRequest) -> Budget:
    """Return what the next boot would agree on with this request, if it finds the same memory."""
    context_tokens = request.context_tokens or report.model_context_tokens
    if context_tokens > report.model_context_tokens:
        raise Refusal(f"a context of {context_tokens:,} is more than the model's {report.model_context_tokens:,}")
    growth = max(1, request.max_chunk_tokens / report.request.max_chunk_tokens)
    offers = {rank: _relaunched(offer, context_tokens, growth) for rank, offer in enumerate(report.offers)}
    if report.request.fraction not in (None, request.fraction):
        offers = {rank: _without_margin(offer) for rank, offer in offers.items()}
    budget = agree(offers, dataclasses.replace(request, added_margin_bytes=0), report.late_bytes)
    blocks = state_blocks(offers, budget.kv_tokens)
    if blocks is not None and blocks < report.stated_requests:
        raise Refusal(f"engine_args: {too_few_blocks(blocks, report.stated_requests)}")
    return budget


def _without_margin(offer: Offer) -> Offer:
    """Drop the engine's own measurement of the cache, which went by the fraction that it was launched with."""
    return dataclasses.replace(offer, engine=dataclasses.replace(offer.engine, most_kv_tokens=None))


def _relaunched(offer: Offer, context_tokens: int, chunk_growth: float) -> Offer:
    """Return the offer of an engine that is launched with another context and chunk."""
    table_bytes = round((context_tokens - offer.model_context_tokens) * offer.kv.bytes_per_context_token)
    return dataclasses.replace(
        offer,
        model_context_tokens=context_tokens,
        kv=dataclasses.replace(offer.kv, fixed_bytes=offer.kv.fixed_bytes + table_bytes),
        engine=dataclasses.replace(offer.engine, peak_bytes=round(offer.engine.peak_bytes * chunk_growth)),
        provisional=False,
    )
