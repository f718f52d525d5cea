"""Say how two sets of knobs differ. Pure."""

import dataclasses
from collections.abc import Collection

from tidegate.adapters.memory.admission import chunk_at, for_step
from tidegate.adapters.protocol.messages import Knobs, Loan
from tidegate.controller.tuning.knobs import PARSERS

COMPARED_PREFIXES = 64


def chunk_sizes(knobs: Knobs, context_tokens: int) -> list[int]:
    prefixes = range(0, context_tokens, max(1, context_tokens // COMPARED_PREFIXES))
    kinds = (for_step(knobs, False), for_step(knobs, False, alone=True), for_step(knobs, True))
    left_out = knobs.gap.high_tokens - knobs.gap.low_tokens if knobs.gap else 0
    return [-left_out, *(chunk_at(own, prefix) for own in kinds for prefix in prefixes)]


def promises_more(sent: Loan | None, possible: Loan | None) -> bool:
    """Whether a loan leaves its short prompts less room than they are now known to take."""
    if sent is None or possible is None:
        return False
    shorter = possible.prompt_tokens < sent.prompt_tokens or possible.chunk_tokens < sent.chunk_tokens
    return shorter or possible.kv_tokens < sent.kv_tokens


def describe_hold(knobs: Knobs) -> str:
    reach = knobs.limits[-1].prefix_tokens if knobs.limits else -1
    longest = f"prompts of more than {reach + 1:,} tokens" if reach > 0 else "all prefills"
    return f"holding {longest} until memory is back or floor_bytes is lowered"


def describe_moves(before: Knobs, after: Knobs, idle_knobs: Collection[str], context_tokens: int) -> list[str]:
    old, new = dataclasses.asdict(before), dataclasses.asdict(after)
    moves = [
        f"{name} {old[name]} -> {new[name]}" for name in PARSERS if old[name] != new[name] and name not in idle_knobs
    ]
    if (loan := after.loan) and loan != before.loan:
        longest = loan.prompt_tokens
        if loan.chunk_tokens < after.chunk_tokens:
            longest = min(longest, after.chunk_tokens, loan.uncached_tokens)
        short = f" while prompts have at most {longest:,}" * (longest < context_tokens)
        moves.append(f"lending the steps' room to the KV cache, which may have {loan.kv_tokens:,} tokens{short}")
    if before.loan and not after.loan:
        moves.append("taking the steps' room back from the KV cache")
    if after.hold and (not before.hold or after.limits != before.limits):
        return [*moves, describe_hold(after)]
    if before.hold and not after.hold:
        return [*moves, "prefills go on"]
    if not moves and (after.limits, after.lone_limits, after.gap) != (before.limits, before.lone_limits, before.gap):
        return ["the chunk sizes for long prefixes"]
    return moves or (
        ["the chunk sizes with prompt logprobs"] if after.logprobs_limits != before.logprobs_limits else []
    )
