"""Work out what a generation's knobs may be, raise its profile by the ranks' real steps, and keep that for later."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from tidegate.adapters.domain.steps import LEAST_PREFILL_TOKENS, Measurement
from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Sample
from tidegate.controller.budget.chunks import halves
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.offers import profile_of
from tidegate.controller.budget.reserve import other_needs, prefill_needs
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.units import GIB, MIB
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.tuning.cache_control import CacheControl
from tidegate.controller.tuning.chunk_schedule import SLACK_BYTES, ChunkSchedule
from tidegate.controller.tuning.knobs import Range, knob_ranges
from tidegate.controller.tuning.settings import TuningSettings

UNMEASURED_RESERVE_BYTES = GIB  # for a guarded engine, whose steps nobody has measured

Plan = tuple[Mapping[str, Range], ChunkSchedule]


class Learning:
    def __init__(
        self, settings: TuningSettings, booted: Booted, profiles: Profiles, cache: CacheControl | None
    ) -> None:
        self._settings, self._booted, self._profiles, self._cache = settings, booted, profiles, cache
        self._in_force = Lever.KV in booted.capabilities.levers  # or the engine has not kept to the budget
        self._boot_profile = self._profile = profile_of(booted.offers)
        self._versions = dict.fromkeys(booted.offers, 0)

    @property
    def budget(self) -> Budget | None:
        return self._booted.budget

    def plan(self) -> Plan:
        """Return the knobs' ranges and the chunk sizes, by all that is known now."""
        ranges, budget = self._ranges(), self.budget
        chunks, logits_bytes = ranges["chunk_tokens"], self._booted.logits_bytes or self._settings.engine_logits_bytes
        listed = (size for size in (budget.chunk_sizes if budget else halves(chunks.high)) if size < chunks.high)
        sizes = tuple(dict.fromkeys([chunks.high, *(_legal(size, chunks) for size in listed)]))
        expandable = all(confirmed.expandable for confirmed in self._booted.confirmations.values())
        if self._profile and self._profile.probed.expandable:  # the ranks turn that on only after they have confirmed
            expandable = True
        schedule = ChunkSchedule(None, 0, sizes, sizes[0], 0, logits_bytes, expandable=expandable)
        if not self._booted.capabilities.budgets:
            return ranges, self._guarded(schedule)
        if budget is None:  # observe mode, with an engine that Tidegate would not have booted
            return ranges, schedule
        engine = self._booted.offers[0].engine
        others_bytes = max(need.reserved_bytes for need in other_needs(self._profile, engine, budget.estimate_share))
        boot_bytes = self._reserve_bytes(self._boot_profile, budget)
        most_bytes = max(boot_bytes, budget.most_reserve_bytes + (self._cache.can_give_bytes if self._cache else 0))
        return ranges, dataclasses.replace(
            schedule,
            profile=self._profile,
            reserve_bytes=min(most_bytes, self._reserve_bytes(self._profile, budget)),
            long_chunk_tokens=budget.min_chunk_tokens,
            context_tokens=budget.context_tokens,
            slack_bytes=max(SLACK_BYTES, others_bytes),  # what a wide batch caches would only be allocated again
            boot_reserve_bytes=boot_bytes,
            skips_sizes=engine.skips_sizes,
            logprobs_tokens=_legal(LEAST_PREFILL_TOKENS, chunks),
        )

    def news(
        self, samples: Mapping[int, tuple[Sample, float]], read_steps: Callable[[], Sequence[Measurement] | None]
    ) -> Plan | None:
        """Return None unless a step has taken more than the profile says. `read_steps` gives those of all ranks."""
        versions = {rank: sample.learned for rank, (sample, _) in samples.items()}
        if not (self._in_force and self._profile) or versions.items() <= self._versions.items():
            return None
        if (steps := read_steps()) is None:
            return None
        self._versions, self._profile = versions, self._profile.raised_by(steps)
        self._profiles.raise_by(self._booted.fingerprint, steps)
        return self.plan()

    def _ranges(self) -> dict[str, Range]:
        booted, ranks = self._booted, self._booted.confirmations.values()
        largest_tokens = min(rank.max_chunk_tokens for rank in ranks)
        alignment = max(rank.chunk_alignment_tokens for rank in ranks)
        if self.budget is not None and self._in_force:
            largest_tokens = min(largest_tokens, max(alignment, self.budget.chunk_tokens))
        least_tokens = min(largest_tokens, self._settings.min_chunk_tokens or 1)
        if booted.capabilities.mode == "guard" and Lever.CHUNKS not in booted.capabilities.levers:
            least_tokens, alignment = largest_tokens, 1
        return knob_ranges(
            largest_tokens,
            max([least_tokens, *(offer.engine.min_chunk_tokens for offer in booted.offers.values())]),
            alignment,
            min(rank.reading.limit_bytes or rank.reading.total_bytes for rank in ranks),
            booted.logits_bytes,
        )

    def _reserve_bytes(self, profile: Profile | None, budget: Budget) -> int:
        if profile is None:
            return min(rank.sum_of("transient", "allocator_slack", "engine_margin") for rank in budget.ranks)
        needs = prefill_needs(profile, budget.workload, self._booted.offers[0].engine.whole_tokens)
        return max(need.reserved_bytes for need in needs)

    def _guarded(self, schedule: ChunkSchedule) -> ChunkSchedule:
        """The engine has left memory for its steps. Half of it may go to the allocator's cache."""
        readings = {rank: confirmed.reading for rank, confirmed in self._booted.confirmations.items()}
        free_bytes = min(share.free_bytes for share in shares(readings, self._booted.capabilities.floor_bytes).values())
        half_bytes = max(0, free_bytes // 2)
        slack_bytes = 0 if schedule.expandable else max(SLACK_BYTES, half_bytes // MIB * MIB)
        reserve_bytes = min(half_bytes, UNMEASURED_RESERVE_BYTES)
        return dataclasses.replace(schedule, reserve_bytes=reserve_bytes, slack_bytes=slack_bytes)


def _legal(tokens: int, chunks: Range) -> int:
    return min(chunks.high, max(chunks.low, tokens // chunks.step * chunks.step))
