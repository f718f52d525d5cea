"""Judge the answers that a new generation gives to the canary. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.controller.errors import WrongAnswers
from tidegate.controller.state.references import Reference
from tidegate.workers.engines.canary import Answer, CanaryResult, Position

CHUNKS = 2.25  # a first, a middle and a partial last one
SPARE_TOKENS = 16  # of the context, for the answer and for drafts
TOLERANCE = 0.25  # in the terms of `distance`; `benchmarks.canary` measures what rounding and damage give
PROMPT_NAMES = ("short", "long")


@dataclass(frozen=True)
class Verdict:
    reason: str
    reference: Reference | None = None  # that is to be stored


def long_tokens(chunk_tokens: int, context_tokens: int) -> int:
    return max(1, min(int(CHUNKS * chunk_tokens), context_tokens - SPARE_TOKENS))


def judge(result: CanaryResult, reference: Reference | None, reference_path: Path) -> Verdict:
    """Raise if the answers are wrong. A reference counts only once a second boot has agreed with it."""
    if result.has_nan:
        raise WrongAnswers("the canary has got NaN logits")
    if result.refusal:
        return Verdict(f"it has not run, since the engine does not take it: {result.refusal}")
    if not any(result.answers):
        return Verdict("no NaN; the engine gives no logprobs to compare")
    if reference is None:
        return Verdict("no NaN; the next boot's answers are compared with these", Reference(result.answers))
    distances = list(map(distance, reference.answers, result.answers))
    furthest = max(distances, default=0)
    if reference.spread is None:
        if furthest > TOLERANCE:
            reason = f"no NaN, but the answers are {furthest:.3f} from the last boot's, so neither is a reference yet"
            return Verdict(reason, Reference(result.answers))
        reason = f"the answers are within {furthest:.3f} of the last boot's, and are the reference from now on"
        return Verdict(reason, Reference(reference.answers, furthest))
    tolerance = TOLERANCE + 2 * reference.spread
    if furthest <= tolerance:
        return Verdict(f"the answers are within {furthest:.3f} of the reference, where {tolerance:.3f} is allowed")
    worst = distances.index(furthest)
    raise WrongAnswers(
        f"the canary's answer to its {PROMPT_NAMES[worst]} prompt is {furthest:.3f} from the reference, "
        f"where {tolerance:.3f} is allowed\n"
        f"The reference has {_show(reference.answers[worst])}.\nThis boot has {_show(result.answers[worst])}.\n"
        f"If the new answers are right, delete {reference_path} and serve again."
    )


def require_alike(standby: CanaryResult, serving: CanaryResult) -> None:
    """Raise unless a standby has answered as the serving generation did."""
    if standby.has_nan:
        raise WrongAnswers("its canary has got NaN logits")
    if standby.refusal and not serving.refusal:
        raise WrongAnswers(f"it has not taken the canary: {standby.refusal}")
    furthest = max(map(distance, serving.answers, standby.answers), default=0)
    if furthest > TOLERANCE:
        raise WrongAnswers(f"its answers to the canary are {furthest:.3f} from the serving generation's")


def distance(first: Answer, second: Answer) -> float:
    """Return the largest share of probability that lies on other tokens in one than in the other: from 0 to 1.

    Positions count until the two have chosen different tokens, which rounding alone can cause.
    """
    largest = 0.0
    for ours, theirs in zip(map(_shares, first), map(_shares, second), strict=False):
        largest = max(largest, 1 - sum(min(share, theirs.get(token, 0)) for token, share in ours.items()))
        if _choices(ours) != _choices(theirs) or len(_choices(ours)) > 1:
            break
    return min(1, largest)


def _shares(position: Position) -> dict[str, float]:
    """Scale the likeliest tokens to a sum of 1, so that a flat distribution is compared as sharply as a peaked one."""
    total = sum(map(math.exp, position.values()))
    return {token: math.exp(logprob) / total for token, logprob in position.items()}


def _choices(position: Position) -> list[str]:
    """Return the token that was chosen, or several that tie."""
    best = max(position.values())
    return [token for token, value in position.items() if value == best]


def _show(answer: Sequence[Position]) -> str:
    return ", ".join(f"{_choices(position)[0]!r} at {max(position.values()):.3f}" for position in answer)
