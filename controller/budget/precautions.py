"""What a boot that ran out of memory does differently the next time. Pure."""

from dataclasses import dataclass, replace

from tidegate.adapters.protocol.messages import Measurement, ProbeShape
from tidegate.controller.config.units import MIB, show_bytes
from tidegate.controller.errors import Refusal, TidegateError

LEAST_CHUNK_TOKENS, LARGE_CHUNK_TOKENS = 256, 2048
LEAST_REQUESTS = 8
LEAST_RESERVE_BYTES = 512 * MIB


@dataclass(frozen=True)
class Precautions:
    max_chunk_tokens: int | None = None  # to launch the engine with
    max_requests: int | None = None
    too_large: tuple[Measurement, ...] = ()  # each with the room that was not enough for it
    warm_up_bytes: int = 0  # kept free beyond the engine's estimate
    room_bytes: int = 0  # beside the weights, when they were taken

    def __str__(self) -> str:
        said = [
            f"chunks of at most {self.max_chunk_tokens:,} tokens" if self.max_chunk_tokens else "",
            f"at most {self.max_requests:,} requests at once" if self.max_requests else "",
            *(f"no probe of {step.shape}" for step in self.too_large),
            f"{show_bytes(self.warm_up_bytes)} more for graphs and warm-up" if self.warm_up_bytes else "",
        ]
        return ", ".join(filter(None, said))


class Relaunch(TidegateError):
    """The boot has failed in a way that the next launch can avoid."""

    def __init__(self, cause: TidegateError, precautions: Precautions) -> None:
        super().__init__(str(cause))
        self.cause, self.precautions = cause, precautions


@dataclass(frozen=True)
class Progress:
    """How far a boot has got since its weights were in."""

    room_bytes: int
    chunk_tokens: int
    requests: int | None = None  # None while unknown, and if the operator has stated them
    stated_requests: int = 0  # vLLM takes no chunk that is smaller
    step: Measurement | None = None  # that the probe is running, with the room for it
    spare_kv_bytes: int | None = None  # once the cache is agreed: how much smaller it could be
    denied_bytes: int = 0  # of the allocation that failed, if the error says so


def after_running_out(before: Precautions, at: Progress, late_bytes: int = 0) -> Precautions | None:
    """None if there is nothing left to give up. `late_bytes` is what warm-up took beyond the plan, if it ended."""
    after = replace(before, room_bytes=at.room_bytes)
    if at.spare_kv_bytes is not None:
        needed_bytes = max(0, late_bytes - before.warm_up_bytes) or LEAST_RESERVE_BYTES
        guesses = (2 * before.warm_up_bytes, at.room_bytes // 10, at.denied_bytes + LEAST_RESERVE_BYTES)
        guess_bytes = 0 if late_bytes else min(at.spare_kv_bytes, max(guesses))
        if needed_bytes <= at.spare_kv_bytes:
            return replace(after, warm_up_bytes=before.warm_up_bytes + max(needed_bytes, guess_bytes))
        return _smaller(after, at)
    if at.step is None or (
        at.step.shape == ProbeShape(at.step.shape.chunk_tokens, 0) and at.step.shape.chunk_tokens <= LEAST_CHUNK_TOKENS
    ):
        return _smaller(after, at)
    if at.requests and (width := at.step.shape.requests + at.step.shape.decodes) >= 2 * LEAST_REQUESTS:
        return replace(after, max_requests=width // 2)
    return replace(after, too_large=(*before.too_large, at.step))


def require_state_blocks(before: Precautions, at: Progress, blocks: int | None, flag: str, stated: bool) -> None:
    """vLLM would find this out only as it captures its graphs. `flag` is the one for the most requests at once."""
    if blocks is None or blocks >= (at.requests or 0):
        return
    said = too_few_blocks(blocks, at.requests or 0)
    if stated:
        raise Refusal(f"engine_args: {said}; lower {flag}")
    fewer = max(1, blocks * 15 // 16)  # the next boot may find less memory
    raise Relaunch(
        Refusal(f"{said}, the default of {flag}"), replace(before, max_requests=fewer, room_bytes=at.room_bytes)
    )


def too_few_blocks(blocks: int, requests: int) -> str:
    return f"each running request needs a block for its state, and the budget leaves {blocks:,} for {requests:,}"


def _smaller(before: Precautions, at: Progress) -> Precautions | None:
    """An engine's profile, its buffers and its graphs all go with the chunk and the batch that it is launched for."""
    after = before
    if at.chunk_tokens > (least_tokens := max(LEAST_CHUNK_TOKENS, at.stated_requests)):
        halvings = 2 if at.chunk_tokens > LARGE_CHUNK_TOKENS else 1
        chunk_tokens = (at.chunk_tokens >> halvings) // LEAST_CHUNK_TOKENS * LEAST_CHUNK_TOKENS
        after = replace(after, max_chunk_tokens=max(least_tokens, chunk_tokens))
    if at.requests and at.requests > LEAST_REQUESTS:
        after = replace(after, max_requests=max(LEAST_REQUESTS, at.requests // 4))
    if after.max_requests and after.max_chunk_tokens:
        after = replace(after, max_requests=min(after.max_requests, after.max_chunk_tokens))
    return (
        None
        if (after.max_chunk_tokens, after.max_requests) == (before.max_chunk_tokens, before.max_requests)
        else after
    )
