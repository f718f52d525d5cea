"""Follow the ranks' logs of real steps with the budget, and keep them for the next boot."""

from collections.abc import Callable, Mapping, Sequence

from tidegate.adapters.messages import Measurement
from tidegate.controller.budget import rooms
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import relearn
from tidegate.controller.deployment import Deployment
from tidegate.controller.knobs import Range, knob_ranges
from tidegate.controller.pacing import Pace, pace_of
from tidegate.controller.recovery.journal import Booted
from tidegate.workers.engines import ENGINES

Plan = tuple[Mapping[str, Range], Pace]


class Learning:
    """`read_steps` gives the most that any rank has logged for each shape."""

    def __init__(self, deployment: Deployment, booted: Booted, read_steps: Callable[[], Sequence[Measurement]]) -> None:
        self._deployment, self._booted, self._read_steps = deployment, booted, read_steps
        self._observe = deployment.config.memory.mode == "observe"
        self._budget, self._offers = booted.budget, booted.offers
        self._versions = dict.fromkeys(booted.offers, 0)

    @property
    def floor_bytes(self) -> int:
        asked = self._deployment.config.memory.floor
        return asked if self._observe or not self._budget else rooms.floor_left(self._budget, self._offers, asked)

    def plan(self) -> Plan:
        """The knobs' ranges and the chunk sizes, by all that is known now."""
        booted, config, ranks = self._booted, self._deployment.config, self._booted.confirmations.values()
        largest_tokens = min(rank.max_chunk_tokens for rank in ranks)
        alignment = max(rank.chunk_alignment_tokens for rank in ranks)
        if self._budget is not None and not self._observe:
            largest_tokens = min(largest_tokens, max(alignment, self._budget.chunk_tokens))
        least_tokens = min(largest_tokens, config.prefill.min_chunk_tokens or 1)
        ranges = knob_ranges(
            largest_tokens,
            max(least_tokens, *(offer.engine.min_chunk_tokens for offer in self._offers.values())),
            alignment,
            min(rank.reading.limit_bytes or rank.reading.total_bytes for rank in ranks),
            booted.logits_bytes,
        )
        logits_bytes = booted.logits_bytes or ENGINES[config.engine].logits_bytes
        return ranges, pace_of(self._budget, self._offers, ranges["chunk_tokens"], logits_bytes)

    def news(self) -> Plan | None:
        """None unless some rank has learned something since the last call."""
        booted, deployment = self._booted, self._deployment
        versions = {rank: sample.learned for rank, (sample, _) in deployment.samples().items()}
        if self._observe or not (booted.budget and booted.fitted) or versions.items() <= self._versions.items():
            return None
        steps, self._versions = self._read_steps(), versions
        self._offers = with_probe(booted.offers, served=tuple(steps))
        self._budget = relearn(self._offers, booted.fitted.wishes, booted.budget, booted.fitted.late_bytes)
        if deployment.samples():  # or its generation is over
            deployment.budget = self._budget
        deployment.lessons.keep_steps(booted.fitted.steps_key, steps)
        return self.plan()
