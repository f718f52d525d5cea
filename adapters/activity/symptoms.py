"""Count what hints at a sick engine, but has sound causes too. The counts feed alerts, and end nothing."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tidegate.adapters.protocol.activity import Symptoms

RUN_TOKENS = 128  # more of one token than a ruler or an indentation takes
HEAD_TOKENS = 1024  # of a prompt; at least one block on nearly every model
HEAD_KEPT_S = 300  # after this, a busy cache may rightly have dropped it
MOST_HEADS = 4096


class Tokens(NamedTuple):
    prompt_ids: Sequence[int]
    output_ids: Sequence[int]
    namespace: Hashable  # prompts share a prefix only within one, such as a salt or a LoRA
    has_stopped: bool  # by its own token, and not for its length or an abort


class SymptomCounter:
    def __init__(self) -> None:
        self.totals = Symptoms()
        self._computed_at: dict[int, float] = {}  # by the hash of a head, the latest last

    def note_prompt(self, tokens: Tokens, cached_tokens: int, arrived_at: float, now: float) -> None:
        """Call this once for a request, when its prefill has begun."""
        if len(tokens.prompt_ids) <= HEAD_TOKENS:
            return
        head = hash((tokens.namespace, *tokens.prompt_ids[:HEAD_TOKENS]))
        computed_at = self._computed_at.pop(head, None)
        if computed_at is not None and 0 < arrived_at - computed_at < HEAD_KEPT_S:
            self._add("shared_prompts")
            if cached_tokens:
                self._add("shared_prompts_hit")
        self._computed_at[head] = now
        if len(self._computed_at) > MOST_HEADS:
            del self._computed_at[next(iter(self._computed_at))]

    def note_run(self, tokens: Tokens) -> bool:
        """Count an output that ends in a long run of one token, and return whether it does."""
        last_ids = tokens.output_ids[-RUN_TOKENS:]
        is_run = len(last_ids) == RUN_TOKENS and len(set(last_ids)) == 1
        if is_run:
            self._add("repeating_answers")
        return is_run

    def note_end(self, tokens: Tokens) -> None:
        if tokens.has_stopped and len(tokens.output_ids) <= 1:  # that one is the token which ends an answer
            self._add("empty_answers")

    def _add(self, name: str) -> None:
        self.totals = dataclasses.replace(self.totals, **{name: getattr(self.totals, name) + 1})
