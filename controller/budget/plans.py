"""Answer "would this fit?" from a boot's report."""

import dataclasses

from tidegate.adapters.protocol.messages import Offer
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import Budget, BudgetRequest
from tidegate.controller.budget.reports import Report
from tidegate.controller.errors import Refusal


def plan(report: Report, request: BudgetRequest) -> Budget:
    """What the next boot would agree on with this request, if it finds the same memory."""
    context_tokens = request.context_tokens or report.model_context_tokens
    if context_tokens > report.model_context_tokens:
        raise Refusal(f"a context of {context_tokens:,} is more than the model's {report.model_context_tokens:,}")
    growth = max(1, request.max_chunk_tokens / report.request.max_chunk_tokens)
    offers = {rank: _relaunched(offer, context_tokens, growth) for rank, offer in enumerate(report.offers)}
    return agree(offers, request, report.late_bytes)


def _relaunched(offer: Offer, context_tokens: int, chunk_growth: float) -> Offer:
    """The offer of an engine that is launched with another context and chunk."""
    table_bytes = round((context_tokens - offer.model_context_tokens) * offer.kv.bytes_per_context_token)
    return dataclasses.replace(
        offer,
        model_context_tokens=context_tokens,
        kv=dataclasses.replace(offer.kv, fixed_bytes=offer.kv.fixed_bytes + table_bytes),
        engine=dataclasses.replace(offer.engine, peak_bytes=round(offer.engine.peak_bytes * chunk_growth)),
        provisional=False,
    )
