"""The step reserve: the memory that is kept free for the costliest step of a workload. Pure."""

from collections.abc import Callable
from dataclasses import dataclass

from tidegate.adapters.domain.cache import EngineFigures
from tidegate.adapters.domain.steps import Gap
from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.memory.table import Cost, Table


@dataclass(frozen=True)
class Workload:
    chunk_tokens: int  # at the start of a prompt that runs alone
    min_chunk_tokens: int  # at the end of the longest one, beside any other requests
    context_tokens: int
    gap: Gap | None = None


@dataclass(frozen=True)
class Need:
    """What one kind of step takes."""

    live_bytes: int
    reserved_bytes: int  # with what the allocator loses between the tensors
    cause: str
    extrapolated: bool = False


def widest_gap(profile: Profile) -> Gap | None:
    """Return the sizes that cost more than a larger one, apart from the smallest, which must always run."""
    table = profile.live
    return Gap(table.sizes[0], table.cheaper_from_tokens) if table.cheaper_from_tokens else None


def prefill_needs(profile: Profile, workload: Workload, whole_tokens: int = 0) -> list[Need]:
    """Return a need for each kind of prefill step that may be the costliest."""
    context, first, last = workload.context_tokens, workload.chunk_tokens, workload.min_chunk_tokens

    def at_the_end(table: Table, tokens: int, gap: Gap | None) -> Cost:
        fullest_tokens = min(tokens, context * profile.probed.max_requests)
        return table.prefill(fullest_tokens, max(1, context - tokens), gap=gap)  # DCP gathers only for a prefix

    needs = [
        _need(
            profile,
            lambda table: at_the_end(table, last, workload.gap),
            f"a chunk of {last:,} tokens at the end of a context of {context:,}",
        ),
        _need(
            profile,
            lambda table: table.prefill(min(first, context), 0, alone=True, gap=workload.gap),
            f"a first chunk of {first:,} tokens",
        ),
    ]
    if whole_tokens > last:
        cause = f"an image of {whole_tokens:,} tokens, which cannot be split"
        needs.append(_need(profile, lambda table: at_the_end(table, whole_tokens, None), cause))
    return needs


def other_needs(profile: Profile | None, engine: EngineFigures, estimate_share: float) -> list[Need]:
    """Return the needs that no chunk size changes. Of what is only estimated, so large a share counts."""
    if profile is None:
        cause = "the engine's own start-up profile" if engine.peak_bytes else "not probed"
        return [Need(engine.peak_bytes, engine.peak_bytes, cause)]
    requests, image_bytes = profile.probed.max_requests, profile.live.image_bytes
    engine_bytes = round(engine.peak_bytes * estimate_share)

    def batch(table: Table) -> Cost:
        measured, whole = table.batch(min(requests, table.widest_batch)), table.batch(requests)
        return Cost(measured.bytes + round((whole.bytes - measured.bytes) * estimate_share), whole.extrapolated)

    live, plain = batch(profile.live), batch(profile.plain)
    return [
        Need(engine_bytes, engine_bytes, "the engine's own start-up profile"),
        Need(
            live.bytes, max(live.bytes, plain.bytes), f"sampling for {requests:,} requests at once", live.extrapolated
        ),
        Need(image_bytes, image_bytes, "a step with an image"),
    ]


def _need(profile: Profile, look_up: Callable[[Table], Cost], cause: str) -> Need:
    live = look_up(profile.live)
    reserved = profile.reserved(live, look_up(profile.plain))
    return Need(live.bytes, max(live.bytes, reserved.bytes), cause, live.extrapolated)
