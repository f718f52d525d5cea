"""Bring a scheduler's KV cache to the size in its knobs, between two steps.

It goes by replicated state alone, and by what all ranks answer together, so each of SGLang's schedulers has its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tidegate.adapters.protocol.messages import ChunkLimit, Knobs, Loan

HEADWAY_TOKENS = 1024  # of output that a shrink leaves each running request room for; more may get it preempted
RETRY_STEPS = 4096  # a loan that is cut short asks for the rest after 1, 2, 4 and so on steps, and then after so many


class Confined(NamedTuple):
    blocks: int  # that the pool now hands out
    stragglers: Sequence[int] = ()  # blocks beyond those, which running requests still use
    sources: Sequence[int] = ()  # blocks whose content is to be moved, and where to
    targets: Sequence[int] = ()


class _Report(NamedTuple):
    wanted_tokens: int
    busy: bool
    refusal: str
    recalled: int


class Pool(Protocol):
    """An engine's allocator of blocks, with its prefix cache and its requests."""

    @property
    def blocks(self) -> int:
        """That it hands out."""

    def longest_prompt(self) -> float:
        """Of all requests that it has. Infinite if one wants its prompt's logprobs, or has images."""

    def backlog_tokens(self) -> Sequence[int]:
        """Of each prompt: what is not known to be computed."""

    def needed_blocks(self) -> int:
        """What the running requests have, and what their prompts and their headway will take. 0 if none runs."""

    def confine(self, blocks: int) -> Confined:
        """Hand out only the first so many from now on. The coldest prefixes make room for what lies beyond."""

    def extend(self, blocks: int) -> Confined: ...


class Resizer:
    """`on_ranks` calls a method of every rank's `RankCache`, and returns once all have answered."""

    def __init__(
        self, pool: Pool, on_ranks: Callable[..., Sequence[Any]], blocks_for: Callable[[int], int], knobs: Knobs
    ) -> None:
        self._pool, self._on_ranks, self._blocks_for, self._knobs = pool, on_ranks, blocks_for, knobs
        self._within_bytes = functools.lru_cache(1)(lambda *sizes: int(min(on_ranks("within_bytes", *sizes))))
        self._now = Confined(pool.blocks)
        self._recalled, self._refusal = 0, ""
        self._reported = _Report(0, False, "", 0)
        self._at_rest = False
        self._steps_cut_short: int | None = None  # with requests, since the ranks could not give the whole loan
        self.admits = True  # or the running requests need more than the cache is to have

    def apply(self, knobs: Knobs) -> None:
        if knobs.version > self._knobs.version and knobs.kv_tokens:
            self._knobs, self._refusal, self._at_rest = knobs, "", False
            self._steps_cut_short = None
        self.step()

    def limited(self, knobs: Knobs) -> Knobs:
        """While the cache has the room of long prompts, they wait."""
        loan = knobs.loan
        if loan is None or self._now.blocks + len(self._now.stragglers) <= self._blocks_for(knobs.kv_tokens):
            return knobs
        short, none = (ChunkLimit(loan.chunk_tokens, reach) for reach in (loan.prompt_tokens - 1, -1))
        return dataclasses.replace(knobs, limits=(short,), lone_limits=(), logprobs_limits=(none,), hold=True)

    def step(self, prompts_wait: bool = True) -> None:
        """Call this before each step is scheduled. Only a prompt can need a loan's room, so decoding pays nothing."""
        if self._at_rest and not (prompts_wait and self._loan):
            return
        tokens, before = self._wanted_tokens(), self._now
        wanted = asked = self._blocks_for(tokens)
        if self._loan:
            wanted = self._within_bytes(self._blocks_for(self._knobs.kv_tokens), asked)
        tries_to_grow = wanted > before.blocks and not self._refusal and self._is_time_to_ask()
        now = self._grown(wanted) if tries_to_grow else self._shrunk(wanted)
        self._now, busy = Confined(now.blocks, now.stragglers), now.blocks > wanted
        self.admits = not (busy and self._pool.needed_blocks())
        report = _Report(tokens, busy, self._refusal if now.blocks < wanted else "", self._recalled)
        same_size = (now.blocks, len(now.stragglers)) == (before.blocks, len(before.stragglers))
        if changed := tries_to_grow or now.sources or not same_size:
            self._on_ranks("settle", *now)
        if changed or report != self._reported:
            self._on_ranks("report", asked, *report)
        cut_short = self._loan and self._steps_cut_short is not None
        self._reported, self._at_rest = report, not (cut_short or busy or now.stragglers)

    @property
    def _loan(self) -> Loan | None:
        loan = self._knobs.loan
        return loan if loan and loan.number != self._recalled else None

    def _is_time_to_ask(self) -> bool:
        """What one step leaves in the allocator's blocks goes only with a later one."""
        if self._steps_cut_short is None or not self._loan:
            return True
        if not self._pool.longest_prompt():
            return False
        steps = self._steps_cut_short = self._steps_cut_short + 1
        return steps.bit_count() == 1 or steps % RETRY_STEPS == 0

    def _grown(self, wanted: int) -> Confined:
        if self._loan:
            reach = min(self._on_ranks("within_reach", wanted, self._knobs.floor_bytes))
            self._steps_cut_short = (self._steps_cut_short or 0) if reach < wanted else None
            if (wanted := max(reach, self._blocks_for(self._knobs.kv_tokens))) <= self._now.blocks:
                return self._now
        self._refusal = self._ask("check", wanted, self._knobs.floor_bytes) or self._ask("take", wanted)
        return self._now if self._refusal else self._pool.extend(wanted)

    def _shrunk(self, wanted: int) -> Confined:
        """As far as the running requests allow."""
        if wanted >= self._now.blocks and not self._now.stragglers:
            return self._now
        return self._pool.confine(min(self._now.blocks, max(wanted, self._pool.needed_blocks())))

    def _wanted_tokens(self) -> int:
        if (loan := self._loan) and self._needs_its_room(loan):
            self._recalled = loan.number
        return loan.kv_tokens if (loan := self._loan) else self._knobs.kv_tokens

    def _needs_its_room(self, loan: Loan) -> bool:
        if self._pool.longest_prompt() > loan.prompt_tokens:
            return True
        if loan.chunk_tokens >= (full_tokens := self._knobs.chunk_tokens):
            return False
        backlog = self._pool.backlog_tokens()
        return sum(backlog) > full_tokens or max(backlog, default=0) > loan.uncached_tokens

    def _ask(self, method: str, *arguments: int) -> str:
        return next(filter(None, self._on_ranks(method, *arguments)), "")
