"""Turn the step reserve that the rule allows into knobs, and into the chunk size for each prefix. Pure."""

import bisect
import functools
from dataclasses import dataclass, replace

from tidegate.adapters.domain.steps import LEAST_PREFILL_TOKENS, Gap
from tidegate.adapters.memory.profile import STRANDED_BYTES, Profile
from tidegate.adapters.protocol.messages import ChunkLimit, Knobs
from tidegate.controller.budget.chunks import SMALLEST_CHUNK_TOKENS
from tidegate.controller.budget.reserve import widest_gap
from tidegate.controller.config.units import MIB
from tidegate.controller.tuning.rule import Allowed, Needs

EMPTY_CACHE_TOKENS = 8192  # with no workspace, the allocator's cache starts to outgrow a step at about this length
SLACK_BYTES = 512 * MIB  # a smaller cache is not worth the wait for the device that a release costs
ANY_PREFIX_TOKENS = 1 << 27
KEPT_KNOBS = 16


@dataclass(frozen=True)
class ChunkSchedule:
    profile: Profile | None
    reserve_bytes: int  # at full speed
    sizes: tuple[int, ...]  # that the engine can run, from the largest down
    long_chunk_tokens: int  # what the budget allows at the longest context
    context_tokens: int
    logits_bytes: int
    slack_bytes: int = SLACK_BYTES
    boot_reserve_bytes: int = 0  # before real steps raised it
    skips_sizes: bool = False  # whether the engine can leave out the sizes of a gap
    expandable: bool = False
    logprobs_tokens: int = LEAST_PREFILL_TOKENS  # the smallest chunk with prompt logprobs

    def needs(self, pinned_chunk_tokens: int | None) -> Needs:
        """A rank that has the reserve that it booted with holds nothing, whatever real steps have taken."""
        smallest_tokens = self.sizes_with(pinned_chunk_tokens)[-1]
        if self.profile is None:
            return Needs(self.reserve_bytes, self.reserve_bytes * smallest_tokens // self.sizes[0])
        step = _Step(self.profile, self.context_tokens, at_full_speed=False, gap=self.widest_gap)
        return Needs(self.reserve_bytes, min(self.boot_reserve_bytes, step.at_the_end_bytes(smallest_tokens)))

    def knobs(self, allowed: Allowed, pinned_chunk_tokens: int | None) -> Knobs:
        """Return them without a version, a floor and a size for the cache."""
        return replace(_knobs(self, allowed.reserve_bytes, pinned_chunk_tokens), hold=allowed.hold)

    @property
    def widest_gap(self) -> Gap | None:
        return widest_gap(self.profile) if self.profile and self.skips_sizes else None

    def sizes_with(self, pinned_tokens: int | None) -> list[int]:
        """A pinned chunk gets smaller only as far as the budget has planned; past that, prefills are held."""
        if pinned_tokens is None:
            return list(self.sizes)
        return [pinned_tokens, *(size for size in self.sizes if self.long_chunk_tokens <= size < pinned_tokens)]


@dataclass(frozen=True)
class _Step:
    """A kind of step, whose cost is looked up by its size and prefix."""

    profile: Profile
    context_tokens: int
    at_full_speed: bool  # or else without a workspace
    gap: Gap | None = None
    alone: bool = False
    logprobs: bool = False

    def bytes(self, tokens: int, prefix_tokens: int) -> int:
        requests = 1 if self.alone else self.profile.probed.max_requests
        shape = (min(tokens, self.context_tokens * requests), prefix_tokens, self.alone, self.logprobs, self.gap)
        plain = self.profile.plain.prefill(*shape)
        return (self.profile.reserved(self.profile.live.prefill(*shape), plain) if self.at_full_speed else plain).bytes

    def at_the_end_bytes(self, tokens: int) -> int:
        return self.bytes(tokens, max(1, self.context_tokens - tokens))

    def limits(self, sizes: list[int], reserve_bytes: int) -> tuple[ChunkLimit, ...]:
        """Return how far each size reaches. Past them all, a step that is not held has the last one."""
        limits: list[ChunkLimit] = []
        reach = -1
        for size in sizes:
            longest = self._longest_prefix(size, reserve_bytes)
            if longest > reach:
                limits.append(ChunkLimit(size, reach := longest))
            if reach >= 0 and reach + size >= self.context_tokens:
                return tuple(limits)
        if not limits or limits[-1].chunk_tokens != sizes[-1]:
            limits.append(ChunkLimit(sizes[-1], reach))
        return tuple(limits)

    def _longest_prefix(self, tokens: int, reserve_bytes: int) -> int:
        """Return -1 if the chunk does not fit at all."""
        prefixes = range(ANY_PREFIX_TOKENS + 1)
        return bisect.bisect(prefixes, reserve_bytes, key=functools.partial(self.bytes, tokens)) - 1


@functools.lru_cache(KEPT_KNOBS)
def _knobs(schedule: ChunkSchedule, lowered_bytes: int | None, pinned_tokens: int | None) -> Knobs:
    profile, sizes = schedule.profile, schedule.sizes_with(pinned_tokens)
    if lowered_bytes is None:
        workspace_bytes = profile.workspace_bytes(schedule.reserve_bytes) if profile else 0
        release_tokens = 0 if workspace_bytes or schedule.expandable else EMPTY_CACHE_TOKENS
        knobs = Knobs(0, sizes[0], release_tokens, schedule.slack_bytes, schedule.logits_bytes, 0)
        knobs = replace(knobs, reserve_bytes=schedule.reserve_bytes, workspace_bytes=workspace_bytes)
    else:  # there is no workspace, so each chunk ends with a release
        slack_bytes = max(MIB, min(schedule.slack_bytes, lowered_bytes) // MIB * MIB)
        knobs = Knobs(0, sizes[0], SMALLEST_CHUNK_TOKENS, slack_bytes, schedule.logits_bytes, 0)
        knobs = replace(knobs, reserve_bytes=lowered_bytes)
    if profile is None:
        return _in_proportion(knobs, sizes, knobs.reserve_bytes / max(1, schedule.reserve_bytes), lowered_bytes is None)

    step = _Step(profile, schedule.context_tokens, at_full_speed=lowered_bytes is None)
    step = replace(step, gap=_narrowest_gap(step, schedule.widest_gap, sizes, knobs.reserve_bytes))
    reserve_bytes = knobs.reserve_bytes
    if lowered_bytes is None and (smallest_bytes := step.at_the_end_bytes(sizes[-1])) > reserve_bytes:
        reserve_bytes = smallest_bytes + STRANDED_BYTES  # a size that takes no more is no reason to slow down
    limits = step.limits(sizes, reserve_bytes)
    lone_limits = replace(step, alone=True).limits(sizes, reserve_bytes) if profile.probed.max_requests > 1 else ()
    logprobs_limits: tuple[ChunkLimit, ...] = ()
    if profile.live.knows_logprobs:  # the budget keeps nothing for them, so they make do with smaller chunks
        smaller = [size for size in (*schedule.sizes, schedule.logprobs_tokens) if size < sizes[0]]
        logprobs_limits = replace(step, logprobs=True).limits([sizes[0], *smaller], reserve_bytes)
    return replace(
        knobs,
        chunk_tokens=sizes[0] if lowered_bytes is None else (lone_limits or limits)[0].chunk_tokens,
        limits=limits,
        lone_limits=lone_limits,
        logprobs_limits=logprobs_limits,
        gap=step.gap,
        split=profile.live.split,
    )


def _in_proportion(knobs: Knobs, sizes: list[int], share: float, at_full_speed: bool) -> Knobs:
    """Without a profile, the chunk and the logits budget shrink as the reserve does."""
    if at_full_speed:
        return knobs
    chunk_tokens = next((size for size in sizes if size <= sizes[0] * share), sizes[-1])
    logits_bytes = max(MIB, knobs.logits_budget_bytes * chunk_tokens // sizes[0] // MIB * MIB)
    return replace(knobs, chunk_tokens=chunk_tokens, logits_budget_bytes=logits_bytes)


def _narrowest_gap(step: _Step, widest: Gap | None, sizes: list[int], reserve_bytes: int) -> Gap | None:
    """Forbid the sizes that cost more than a larger one does, as far as they do not fit."""
    if widest is None:
        return None
    below = min(sizes[0], widest.high_tokens - 1)
    if step.at_the_end_bytes(below) <= reserve_bytes:
        return None
    gaps = (Gap(size, widest.high_tokens) for size in sizes if widest.low_tokens < size < widest.high_tokens)
    return next((gap for gap in gaps if replace(step, gap=gap).at_the_end_bytes(below) <= reserve_bytes), widest)
