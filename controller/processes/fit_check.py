"""Refuse a config that the running generation's boot shows cannot fit, before its engine is touched. Pure."""

import dataclasses
import re
from collections.abc import Sequence

from tidegate.controller.budget import plans
from tidegate.controller.budget.reports import Report
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import wiring
from tidegate.controller.state.snapshot import Snapshot

_SIZES = re.compile(r"max_context_tokens|memory\.(kv|floor|fraction|limit)|prefill\.m(ax|in)_chunk_tokens")
_WITHOUT_EFFECT = re.compile(r"listen|gateway\..*")
_OF_ANOTHER_SHAPE = re.compile(r"model|engine|parallel\..*|placement\[\d+\]\.address|memory\.mode")


def require_fit(new: ResolvedConfig, changed_keys: Sequence[str], now: Snapshot) -> list[str]:
    """Return notes. Where other keys change too, which may free memory, what would not fit is only a note."""
    if new.config.mode == "observe" or not any(_SIZES.fullmatch(key) for key in changed_keys):
        return []
    _require_cache_within_memory(new, now)
    other_keys = [key for key in changed_keys if not (_SIZES.fullmatch(key) or _WITHOUT_EFFECT.fullmatch(key))]
    if any(_OF_ANOTHER_SHAPE.fullmatch(key) for key in other_keys):
        return []
    try:
        if now.sized is not None:
            _plan(new, now.sized.report, now.history.device)
        elif not any(key.startswith("memory.") for key in changed_keys):
            _require_context_within_cache(new, now)
    except Refusal as refusal:
        if other_keys:
            return [f"this fits only if the change of {', '.join(other_keys)} frees memory: {refusal.problems[0]}"]
        way_out = "that is by the last boot; if memory has been freed since, `tidegate restart` measures it anew"
        raise Refusal(*refusal.problems, way_out) from None
    return []


def _plan(new: ResolvedConfig, report: Report, device: str) -> None:
    config = new.config
    settings = wiring.boot_settings(new, device)
    chunk_tokens = settings.chunk_tokens or report.request.max_chunk_tokens
    offers = tuple(
        dataclasses.replace(offer, reading=dataclasses.replace(offer.reading, limit_bytes=config.memory.limit))
        for offer in report.offers
    )
    # `check` has compared the context with the model's, and knows the flags that lengthen that.
    longest_tokens = max(report.model_context_tokens, config.max_context_tokens or 0)
    report = dataclasses.replace(report, offers=offers, model_context_tokens=longest_tokens)
    floor_bytes = config.memory.floor_bytes(report.unified_bytes)
    plans.plan(report, dataclasses.replace(settings.request, floor_bytes=floor_bytes, max_chunk_tokens=chunk_tokens))


def _require_cache_within_memory(new: ResolvedConfig, now: Snapshot) -> None:
    memory = new.config.memory
    totals = [sample.reading.total_bytes for sample, _ in now.samples().values()]
    if memory.kv and memory.kv.bytes and totals and memory.kv.bytes > max(totals):
        raise Refusal(f"memory.kv: {show_bytes(memory.kv.bytes)} is more than a rank's {show_bytes(max(totals))}")


def _require_context_within_cache(new: ResolvedConfig, now: Snapshot) -> None:
    """A guarded engine sizes its cache as it did before. With sliding windows, its tokens depend on the context."""
    context_tokens = new.config.max_context_tokens or 0
    kv_tokens = min(now.kv_tokens.values(), default=0)
    if 0 < kv_tokens < context_tokens and not new.model.shape.has_sliding_window:
        raise Refusal(f"max_context_tokens: {context_tokens:,} is more than the KV cache's {kv_tokens:,} tokens")
