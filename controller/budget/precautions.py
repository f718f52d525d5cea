"""What a launch does differently after the engine has run out of memory. Pure."""

from dataclasses import dataclass, replace

from tidegate.adapters.domain.steps import Measurement
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.controller.budget.chunks import SMALLEST_CHUNK_TOKENS
from tidegate.controller.budget.ledger import usual_margin_bytes
from tidegate.controller.budget.probe_plan import STRIDE
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import Refusal, TidegateError

LEAST_REQUESTS = 8  # a narrower batch saves next to nothing


@dataclass(frozen=True)
class Precautions:
    max_chunk_tokens: int | None = None  # to launch the engine with
    max_requests: int | None = None
    too_large: tuple[Measurement, ...] = ()  # steps of the probe, each with more than there was for it
    added_margin_bytes: int = 0
    free_then_bytes: int = 0  # beside the weights, when the first three were taken
    is_untried: bool = False  # no boot has served with them yet

    @property
    def lowers_sizes(self) -> bool:
        return bool(self.max_chunk_tokens or self.max_requests or self.too_large)

    def margin_only(self) -> "Precautions":
        return Precautions(added_margin_bytes=self.added_margin_bytes)

    def __str__(self) -> str:
        parts = [
            f"chunks of at most {self.max_chunk_tokens:,} tokens" if self.max_chunk_tokens else "",
            f"at most {self.max_requests:,} requests at once" if self.max_requests else "",
            *(f"no probe of {step.shape}" for step in self.too_large),
            f"{show_bytes(self.added_margin_bytes)} more margin" if self.added_margin_bytes else "",
        ]
        return ", ".join(filter(None, parts))


class Relaunch(TidegateError):
    """The boot has failed in a way that the next launch can avoid."""

    def __init__(self, cause: TidegateError, precautions: Precautions) -> None:
        super().__init__(str(cause))
        self.cause, self.precautions = cause, replace(precautions, is_untried=True)


@dataclass(frozen=True)
class Progress:
    """How far a boot has got since its weights were in."""

    free_bytes: int
    chunk_tokens: int
    usual_margin_bytes: int
    requests: int | None = None  # None while unknown, and if the operator has stated them
    stated_requests: int = 0  # vLLM takes no chunk that is smaller
    step: Measurement | None = None  # that the probe is running, with the memory that is free for it
    spare_kv_bytes: int | None = None  # once the cache is agreed: how much smaller it could be
    denied_bytes: int = 0  # of the allocation that failed, if the error says so


def with_doubled_margin(before: Precautions, memory_bytes: int, denied_bytes: int = 0) -> Precautions:
    """Raise the margin after a death in service, but only until it makes a clear difference to the rank's memory.

    An engine that still dies then is not short of margin, and more would only take its cache and its context away.
    """
    most_bytes = max(round(memory_bytes * CLEAR_DIFFERENCE), denied_bytes, before.added_margin_bytes)
    return _with_more_margin(before, usual_margin_bytes(memory_bytes), denied_bytes, most_bytes)


def after_running_out(before: Precautions, at: Progress) -> Precautions | None:
    """Return None if there is nothing left to give up. Until the cache is agreed, a margin would change nothing."""
    if at.spare_kv_bytes is not None and at.spare_kv_bytes >= at.usual_margin_bytes:
        most_bytes = before.added_margin_bytes + at.spare_kv_bytes
        return _with_more_margin(before, at.usual_margin_bytes, at.denied_bytes, most_bytes)
    after, step = replace(before, free_then_bytes=at.free_bytes), at.step
    if step is None or at.spare_kv_bytes is not None:
        return _smaller(after, at)
    if step.shape.is_plain and not step.shape.prefix_tokens and step.shape.chunk_tokens <= SMALLEST_CHUNK_TOKENS:
        return _smaller(after, at)
    if at.requests and step.shape.width >= 2 * LEAST_REQUESTS:
        return replace(after, max_requests=step.shape.width // 2)
    least_bytes = round(step.live_bytes * (1 + CLEAR_DIFFERENCE))
    return replace(after, too_large=(*before.too_large, Measurement(step.shape, least_bytes, least_bytes, 0)))


def require_state_blocks(before: Precautions, at: Progress, blocks: int | None, flag: str, stated: bool) -> None:
    """End a boot whose cache has too few blocks for its requests' states, before vLLM finds that out in graph capture.

    `flag` is the engine's flag for the most requests at once.
    """
    if blocks is None or blocks >= (at.requests or 0):
        return
    problem = too_few_blocks(blocks, at.requests or 0)
    if stated:
        raise Refusal(f"engine_args: {problem}; lower {flag}")
    fewer = max(1, int(blocks * (1 - CLEAR_DIFFERENCE)))  # the next boot may find less memory
    raise Relaunch(
        Refusal(f"{problem}, the default of {flag}"), replace(before, max_requests=fewer, free_then_bytes=at.free_bytes)
    )


def too_few_blocks(blocks: int, requests: int) -> str:
    return f"each running request needs a block for its state, and the budget leaves {blocks:,} for {requests:,}"


def _with_more_margin(before: Precautions, usual_bytes: int, denied_bytes: int, most_bytes: int) -> Precautions:
    """Double the margin, or add the allocation that failed if that is more."""
    margin_bytes = usual_bytes + before.added_margin_bytes
    added_bytes = before.added_margin_bytes + max(margin_bytes, denied_bytes)
    return replace(before, added_margin_bytes=min(added_bytes, most_bytes))


def _smaller(before: Precautions, at: Progress) -> Precautions | None:
    """Lower the chunk and the batch by a stride, since an engine's profile, buffers and graphs go with them."""
    after = before
    if at.chunk_tokens > (least_tokens := max(SMALLEST_CHUNK_TOKENS, at.stated_requests)):
        chunk_tokens = at.chunk_tokens // STRIDE // SMALLEST_CHUNK_TOKENS * SMALLEST_CHUNK_TOKENS
        after = replace(after, max_chunk_tokens=max(least_tokens, chunk_tokens))
    if at.requests and at.requests > LEAST_REQUESTS:
        after = replace(after, max_requests=max(LEAST_REQUESTS, at.requests // STRIDE))
    if after.max_requests and after.max_chunk_tokens:
        after = replace(after, max_requests=min(after.max_requests, after.max_chunk_tokens))
    is_same = (after.max_chunk_tokens, after.max_requests) == (before.max_chunk_tokens, before.max_requests)
    return None if is_same else after
