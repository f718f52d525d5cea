"""What a launch does differently after the engine has run out of memory. Pure."""

from dataclasses import dataclass, replace

from tidegate.adapters.protocol.messages import Measurement
from tidegate.controller.budget.chunks import SMALLEST_CHUNK_TOKENS
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import Refusal, TidegateError

LEAST_REQUESTS = 8  # a narrower batch saves next to nothing
ROOMIER = 1.1  # a boot with so much more free memory than an earlier one does not go by what that one lacked
QUIET_S = 24 * 3600  # of service, which halve what was added to the margin: a day has every kind of traffic


@dataclass(frozen=True)
class Precautions:
    max_chunk_tokens: int | None = None  # to launch the engine with
    max_requests: int | None = None
    too_large: tuple[Measurement, ...] = ()  # steps of the probe, each with more than there was for it
    added_margin_bytes: int = 0
    free_then_bytes: int = 0  # beside the weights, when the first three were taken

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
        self.cause, self.precautions = cause, precautions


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


def with_doubled_margin(before: Precautions, usual_bytes: int, denied_bytes: int = 0) -> Precautions:
    """The margin also grows by at least the allocation that failed."""
    margin_bytes = usual_bytes + before.added_margin_bytes
    return replace(before, added_margin_bytes=before.added_margin_bytes + max(margin_bytes, denied_bytes))


def after_quiet_service(before: Precautions, usual_bytes: int) -> Precautions:
    """Halve the margin, down to the usual one."""
    return replace(before, added_margin_bytes=max(0, (before.added_margin_bytes - usual_bytes) // 2))


def after_running_out(before: Precautions, at: Progress) -> Precautions | None:
    """Return None if there is nothing left to give up. Until the cache is agreed, a margin would change nothing."""
    if at.spare_kv_bytes is not None and at.spare_kv_bytes >= at.usual_margin_bytes:
        doubled = with_doubled_margin(before, at.usual_margin_bytes, at.denied_bytes)
        most_bytes = before.added_margin_bytes + at.spare_kv_bytes
        return replace(doubled, added_margin_bytes=min(most_bytes, doubled.added_margin_bytes))
    after, step = replace(before, free_then_bytes=at.free_bytes), at.step
    if step is None or at.spare_kv_bytes is not None:
        return _smaller(after, at)
    if step.shape.is_plain and not step.shape.prefix_tokens and step.shape.chunk_tokens <= SMALLEST_CHUNK_TOKENS:
        return _smaller(after, at)
    if at.requests and step.shape.width >= 2 * LEAST_REQUESTS:
        return replace(after, max_requests=step.shape.width // 2)
    least_bytes = round(step.live_bytes * ROOMIER)
    return replace(after, too_large=(*before.too_large, Measurement(step.shape, least_bytes, least_bytes, 0)))


def require_state_blocks(before: Precautions, at: Progress, blocks: int | None, flag: str, stated: bool) -> None:
    """vLLM would find this out only as it captures its graphs. `flag` is the one for the most requests at once."""
    if blocks is None or blocks >= (at.requests or 0):
        return
    problem = too_few_blocks(blocks, at.requests or 0)
    if stated:
        raise Refusal(f"engine_args: {problem}; lower {flag}")
    fewer = max(1, int(blocks / ROOMIER))  # the next boot may find less memory
    raise Relaunch(
        Refusal(f"{problem}, the default of {flag}"), replace(before, max_requests=fewer, free_then_bytes=at.free_bytes)
    )


def too_few_blocks(blocks: int, requests: int) -> str:
    return f"each running request needs a block for its state, and the budget leaves {blocks:,} for {requests:,}"


def _smaller(before: Precautions, at: Progress) -> Precautions | None:
    """An engine's profile, buffers and graphs go with the chunk and the batch. A launch is dear, so take a quarter."""
    after = before
    if at.chunk_tokens > (least_tokens := max(SMALLEST_CHUNK_TOKENS, at.stated_requests)):
        chunk_tokens = at.chunk_tokens // 4 // SMALLEST_CHUNK_TOKENS * SMALLEST_CHUNK_TOKENS
        after = replace(after, max_chunk_tokens=max(least_tokens, chunk_tokens))
    if at.requests and at.requests > LEAST_REQUESTS:
        after = replace(after, max_requests=max(LEAST_REQUESTS, at.requests // 4))
    if after.max_requests and after.max_chunk_tokens:
        after = replace(after, max_requests=min(after.max_requests, after.max_chunk_tokens))
    is_same = (after.max_chunk_tokens, after.max_requests) == (before.max_chunk_tokens, before.max_requests)
    return None if is_same else after
