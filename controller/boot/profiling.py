"""Get one boot its profile: a stored one that passes its check, or else a new one."""

import dataclasses
from collections.abc import Sequence

from tidegate.adapters.domain.steps import Measurement, Probed, ProbeShape, Reach
from tidegate.adapters.memory.profile import Profile, highest
from tidegate.adapters.protocol.messages import Offer
from tidegate.controller.boot.probing import Prober
from tidegate.controller.budget import checking, probe_plan
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.probe_plan import Bounds
from tidegate.controller.state.events import EventLog


class Profiling:
    """Runs a boot's steps. If the stored profile fails its check, `stored` becomes None."""

    def __init__(self, prober: Prober, events: EventLog, bounds: Bounds, stored: Probed | None) -> None:
        self._prober, self._events, self._bounds, self.stored = prober, events, bounds, stored
        self._checked: tuple[Measurement, ...] = ()

    def probe(self) -> None:
        """Check the stored profile, or measure a new one. An engine that rehearses leaves the check until then."""
        history = self._prober.run(self._check_or_measure, unless=Offer)
        if self.stored:
            self._checked = history

    def result(self, offered: Probed | None) -> Probed | None:
        """Return the profile, given what the ranks have put into their offers."""
        return _raised(self.stored, self._checked) if self.stored else offered

    def rehearse(self, probed: Probed, agreed: Budget | None, chunk_tokens: int) -> Probed:
        """Run steps on the engine as it will serve, with its real cache, its graphs and its draft model.

        Steps inside graphs take less than the probe saw. That is worth measuring all anew only if the chunk is lowered.
        """
        if agreed is None:
            self._prober.run(lambda *_: None)
            return probed
        is_lowered = agreed.min_chunk_tokens < self._bounds.max_chunk_tokens
        measures_anew = is_lowered and not self.stored
        was_stored, profile = self.stored is not None, Profile(probed)
        self._bounds = dataclasses.replace(self._bounds, max_chunk_tokens=chunk_tokens)

        def choose(history: Sequence[Measurement], reach: Reach, free_bytes: int) -> ProbeShape | None:
            reach = dataclasses.replace(reach, context_tokens=min(reach.context_tokens, agreed.context_tokens))
            if was_stored or measures_anew:
                return self._check_or_measure(history, reach, free_bytes)
            shape = checking.next_check(profile, history, reach, free_bytes, self._bounds)
            return shape or checking.next_batch(history, reach, free_bytes, self._bounds)

        history = self._prober.run(choose)
        if history[0].error:
            return probed
        if was_stored and not self.stored:  # none of a stale profile's figures may stand in for a missing one
            return dataclasses.replace(probed, measured=history, served=())
        if measures_anew:
            return _replaced(probed, history)
        return _raised(probed, history)

    def _check_or_measure(self, history: Sequence[Measurement], reach: Reach, free_bytes: int) -> ProbeShape | None:
        if self.stored:
            profile = Profile(self.stored)
            if not checking.is_stale(profile, history):
                return checking.next_check(profile, history, reach, free_bytes, self._bounds)
            self.stored = None
            cause = f"{history[-1].shape} takes more than the stored profile says"
            self._events.add("budget", f"{cause}, so the probe measures anew")
        return probe_plan.next_shape(history, reach, free_bytes, self._bounds)


def _raised(probed: Probed, history: Sequence[Measurement]) -> Probed:
    return dataclasses.replace(probed, served=highest(probed.served, checking.overruns(Profile(probed), history)))


def _replaced(probed: Probed, history: Sequence[Measurement]) -> Probed:
    """Keep the probe's figures for the shapes that the rehearsal had no memory for. Its workspaces do not count."""
    rehearsed = {step.shape for step in history if not step.error}
    has_workspace = any(shape.workspace_percent for shape in rehearsed)
    kept = (step for step in probed.measured if step.shape not in rehearsed)
    kept = (step for step in kept if not (has_workspace and step.shape.workspace_percent))
    return dataclasses.replace(probed, measured=(*kept, *history))
