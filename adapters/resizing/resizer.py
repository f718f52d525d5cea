"""Bring a scheduler's KV cache to the size in its knobs, between two steps.

It goes by replicated state alone, and by what all ranks answer together, so each of SGLang's schedulers has its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tidegate.adapters.protocol.messages import Knobs

HEADWAY_TOKENS = 1024  # of output that a shrink keeps for each running request; more may get it preempted


class Confined(NamedTuple):
    blocks: int  # that the pool now hands out
    stragglers: Sequence[int] = ()  # blocks beyond those, which running requests still use
    sources: Sequence[int] = ()  # blocks whose content is to be moved, and where to
    targets: Sequence[int] = ()


class _Report(NamedTuple):
    wanted_tokens: int
    busy: bool
    refusal: str


class Pool(Protocol):
    """An engine's allocator of blocks, with its prefix cache and its requests."""

    @property
    def blocks(self) -> int:
        """How many blocks it hands out."""

    def needed_blocks(self) -> int:
        """What the running requests have, and what their prompts and their headway will take. 0 if none runs."""

    def confine(self, blocks: int) -> Confined:
        """Hand out only the first so many from now on. The coldest prefixes give way to what lies beyond."""

    def extend(self, blocks: int) -> Confined: ...


class Resizer:
    """`on_ranks` calls a method of every rank's `RankCache`, and returns once all have answered."""

    def __init__(
        self, pool: Pool, on_ranks: Callable[..., Sequence[Any]], blocks_for: Callable[[int], int], knobs: Knobs
    ) -> None:
        self._pool, self._on_ranks, self._blocks_for, self._knobs = pool, on_ranks, blocks_for, knobs
        self._now = Confined(pool.blocks)
        self._refusal = ""
        self._reported = _Report(0, False, "")
        self._at_rest = False
        self.admits = True  # or the running requests need more than the cache is to have

    def apply(self, knobs: Knobs) -> None:
        if knobs.version > self._knobs.version and knobs.kv_tokens:
            self._knobs, self._refusal, self._at_rest = knobs, "", False
        self.step()

    def sleep(self, knobs: Knobs, sleep_on_ranks: Callable[[Knobs], Knobs]) -> Knobs:
        """Shrink an idle cache, wait until the ranks wake, and grow it again. Return the knobs that they woke with."""
        self.apply(knobs)
        awake = sleep_on_ranks(knobs)
        self.apply(awake)
        if self._refusal:  # no request would fit
            raise MemoryError(f"the KV cache cannot grow after the sleep: {self._refusal}")
        return awake

    def start_over(self, knobs: Knobs) -> None:
        """Give a standby's empty pool the size in those knobs. The ranks get its memory when they adopt."""
        blocks = self._blocks_for(knobs.kv_tokens)
        self._now = self._pool.extend(blocks) if blocks > self._now.blocks else self._pool.confine(blocks)
        self._knobs, self._refusal, self._at_rest = knobs, "", False
        self._reported = _Report(0, False, "")
        self._on_ranks("expect", self._now.blocks)

    def step(self) -> None:
        """Call this before each step is scheduled."""
        if self._at_rest:
            return
        tokens, before = self._knobs.kv_tokens, self._now
        wanted = self._blocks_for(tokens)
        tries_to_grow = wanted > before.blocks and not self._refusal
        now = self._grown(wanted) if tries_to_grow else self._shrunk(wanted)
        self._now, busy = Confined(now.blocks, now.stragglers), now.blocks > wanted
        self.admits = not (busy and self._pool.needed_blocks())
        report = _Report(tokens, busy, self._refusal if now.blocks < wanted else "")
        same_size = (now.blocks, len(now.stragglers)) == (before.blocks, len(before.stragglers))
        if changed := tries_to_grow or now.sources or not same_size:
            self._on_ranks("settle", *now)
        if changed or report != self._reported:
            self._on_ranks("report", wanted, *report)
        self._reported, self._at_rest = report, not (busy or now.stragglers)

    def _grown(self, wanted: int) -> Confined:
        self._refusal = self._ask("check", wanted, self._knobs.floor_bytes) or self._ask("take", wanted)
        return self._now if self._refusal else self._pool.extend(wanted)

    def _shrunk(self, wanted: int) -> Confined:
        """Shrink as far as the running requests allow."""
        if wanted >= self._now.blocks and not self._now.stragglers:
            return self._now
        return self._pool.confine(min(self._now.blocks, max(wanted, self._pool.needed_blocks())))

    def _ask(self, method: str, *arguments: int) -> str:
        return next(filter(None, self._on_ranks(method, *arguments)), "")
