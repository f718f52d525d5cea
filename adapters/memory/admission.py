"""How large a prefill step may be. Pure, and a function of replicated state only: ranks that disagree would hang."""

import dataclasses
from collections.abc import Iterable

from tidegate.adapters.protocol.messages import Knobs


def for_step(knobs: Knobs, logprobs: bool, alone: bool = False) -> Knobs:
    """Return the knobs for a step in which any request wants the logprobs of its prompt, or that has only one."""
    limits = knobs.logprobs_limits if logprobs else knobs.lone_limits if alone else ()
    return dataclasses.replace(knobs, limits=limits) if limits else knobs


def chunk_at(knobs: Knobs, prefix_tokens: int) -> int:
    """Return the chunk of a step whose requests have that many tokens of prefix in all, or 0 if it must wait."""
    for limit in knobs.limits:
        if prefix_tokens <= limit.prefix_tokens:
            return min(knobs.chunk_tokens, limit.chunk_tokens)
    if knobs.hold:
        return 0
    return min(knobs.chunk_tokens, knobs.limits[-1].chunk_tokens) if knobs.limits else knobs.chunk_tokens


def is_held(knobs: Knobs, prompt_tokens: int) -> bool:
    """A prompt that would stall halfway, with its cache taken, does not start. Shorter ones may pass it."""
    return prompt_tokens > 1 and not chunk_at(knobs, prompt_tokens - 1)


def step_tokens(knobs: Knobs, batch_prefix_tokens: int | None, prefix_tokens: int, new_prompt_tokens: int = 0) -> int:
    """Return the most tokens in the step if one more request joins it, or 0 if it may not.

    `batch_prefix_tokens` is None for a step's first request. Prefixes add up, since some backends' buffers span all.
    """
    if new_prompt_tokens == 1:  # the engines' own health checks must not be held
        return knobs.chunk_tokens
    if is_held(knobs, new_prompt_tokens):
        return 0
    if batch_prefix_tokens is None:
        return chunk_at(knobs, prefix_tokens)
    total = batch_prefix_tokens + prefix_tokens
    return 0 if knobs.limits and total > knobs.limits[-1].prefix_tokens else chunk_at(knobs, total)


def mixed_step(knobs: Knobs, tokens: int, decode_tokens: int, prompts: Iterable[int]) -> tuple[int | None, int]:
    """How many of the prompts may share a step, or None for all, and its most tokens. The scratch for short prompts
    comes on top of the long ones' memory, and the sum must stay within what a step of one kind may take.

    `prompts` has what each has yet to compute, in the order in which they would get it.
    """
    if (split := knobs.split) is None:
        return None, tokens
    split_tokens = min(tokens, knobs.gap.cut(split.step_tokens) if knobs.gap else split.step_tokens)
    left_tokens = max(tokens, split.weight * split_tokens) - split.weight * decode_tokens
    used_tokens, any_long = decode_tokens, False
    for number, wanted_tokens in enumerate(prompts):
        is_long = (new_tokens := min(wanted_tokens, tokens - used_tokens)) > split.prompt_tokens
        cost_tokens, any_long = new_tokens * (1 if is_long else split.weight), any_long or is_long
        if number and any_long and cost_tokens > left_tokens:
            fits_in_part = is_long and left_tokens > split.prompt_tokens
            return (number + 1, used_tokens + left_tokens) if fits_in_part else (number, tokens)
        left_tokens, used_tokens = left_tokens - cost_tokens, used_tokens + new_tokens
        if used_tokens >= tokens:
            break
    return None, tokens
