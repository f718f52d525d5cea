"""Follow the ranks' logs of real steps with the budget, and keep them for the next boot."""

from collections.abc import Callable, Mapping, Sequence

from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Measurement, Sample
from tidegate.controller.budget import rooms
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import relearn
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule, schedule_of, unbudgeted
from tidegate.controller.tuning.knobs import Range, knob_ranges
from tidegate.controller.tuning.settings import TuningSettings

Plan = tuple[Mapping[str, Range], ChunkSchedule]


class Learning:
    def __init__(self, settings: TuningSettings, booted: Booted, lessons: Lessons) -> None:
        self._settings, self._booted, self._lessons = settings, booted, lessons
        self._in_force = Lever.KV in booted.terms.levers  # or the engine has not kept to the budget
        self.budget, self._offers = booted.budget, booted.offers
        self._versions = dict.fromkeys(booted.offers, 0)

    @property
    def floor_bytes(self) -> int:
        asked = self._booted.terms.floor_bytes
        return rooms.floor_left(self.budget, self._offers, asked) if self._in_force and self.budget else asked

    def plan(self) -> Plan:
        """The knobs' ranges and the chunk sizes, by all that is known now."""
        booted, ranks = self._booted, self._booted.confirmations.values()
        largest_tokens = min(rank.max_chunk_tokens for rank in ranks)
        alignment = max(rank.chunk_alignment_tokens for rank in ranks)
        if self.budget is not None and self._in_force:
            largest_tokens = min(largest_tokens, max(alignment, self.budget.chunk_tokens))
        least_tokens = min(largest_tokens, self._settings.min_chunk_tokens or 1)
        if booted.terms.mode == "guard" and Lever.CHUNKS not in booted.terms.levers:
            least_tokens, alignment = largest_tokens, 1
        ranges = knob_ranges(
            largest_tokens,
            max([least_tokens, *(offer.engine.min_chunk_tokens for offer in self._offers.values())]),
            alignment,
            min(rank.reading.limit_bytes or rank.reading.total_bytes for rank in ranks),
            booted.logits_bytes,
        )
        logits_bytes = booted.logits_bytes or self._settings.engine_logits_bytes
        if not booted.terms.budgets:
            return ranges, unbudgeted(booted.confirmations, self.floor_bytes, ranges["chunk_tokens"], logits_bytes)
        return ranges, schedule_of(self.budget, self._offers, ranges["chunk_tokens"], logits_bytes)

    def news(
        self, samples: Mapping[int, tuple[Sample, float]], read_steps: Callable[[], Sequence[Measurement] | None]
    ) -> Plan | None:
        """None unless some rank has learned something. `read_steps` gives the most that any has for each shape."""
        booted, versions = self._booted, {rank: sample.learned for rank, (sample, _) in samples.items()}
        if not (self._in_force and booted.budget and booted.fitted) or versions.items() <= self._versions.items():
            return None
        if (steps := read_steps()) is None:
            return None
        self._versions, self._offers = versions, with_probe(booted.offers, served=tuple(steps))
        self.budget = relearn(self._offers, booted.fitted.request, booted.budget, booted.fitted.late_bytes)
        self._lessons.keep_steps(booted.fitted.steps_key, steps)
        return self.plan()
