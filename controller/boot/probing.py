"""Have the ranks run the steps that the controller chooses: the probe, the check of a profile, and the rehearsal."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from tidegate.adapters.domain.steps import Measurement, ProbeShape, Reach
from tidegate.adapters.protocol.messages import NextStep, Probing, Proceed, Question
from tidegate.controller.boot.barrier import BootBarrier
from tidegate.controller.budget.offers import worst_of
from tidegate.controller.budget.shares import shares
from tidegate.controller.errors import EngineFailure
from tidegate.controller.state.events import EventLog

# From the steps so far, what the engine can run and the free memory, to the next step or to None at the end.
Choose = Callable[[Sequence[Measurement], Reach, int], ProbeShape | None]


class Prober:
    def __init__(self, barrier: BootBarrier, events: EventLog, floor_bytes: int) -> None:
        self._barrier, self._events, self._floor_bytes = barrier, events, floor_bytes
        self.running: Measurement | None = None  # with the memory that the tightest rank has for it
        self.requests = 0  # the widest batch that the engine can run

    def run(self, choose: Choose, unless: type[Question] | None = None) -> tuple[Measurement, ...]:
        """Return the most that any rank has measured of each step, or nothing if they ask the other question."""
        while probings := self._barrier.gather(Probing, unless):
            reach, history = _common_reach(probings), worst_of(probing.measured for probing in probings.values())
            self.running, self.requests = None, reach.requests
            self._check_last_step(probings)
            split = shares({rank: probing.reading for rank, probing in probings.items()}, self._floor_bytes)
            free_bytes = min(share.free_bytes for share in split.values())
            if (shape := choose(history, reach, free_bytes)) is None:
                self._barrier.answer(Proceed())
                return history
            self.running = Measurement(shape, free_bytes, free_bytes, 0)
            self._barrier.answer(NextStep(shape))
        return ()

    def _check_last_step(self, probings: Mapping[int, Probing]) -> None:
        """If only some ranks could not run it, they no longer agree on the order of their collectives."""
        last_steps = {rank: probing.measured[-1] for rank, probing in probings.items() if probing.measured}
        failed = {rank: step for rank, step in last_steps.items() if step.error}
        if not failed:
            return
        rank, step = next(iter(failed.items()))
        if len(failed) < len(probings):
            raise EngineFailure(f"rank {rank}: the probe of {step.shape} failed: {step.error}")
        warning = f"the engine could not run a probe of {step.shape}, so real steps will show that cost"
        self._events.add("warning", f"{warning}: {step.error.splitlines()[0]}")


def _common_reach(probings: Mapping[int, Probing]) -> Reach:
    reaches = [probing.reach for probing in probings.values()]
    return dataclasses.replace(
        reaches[0],
        context_tokens=min(reach.context_tokens for reach in reaches),
        requests=min(reach.requests for reach in reaches),
        can_carve=all(reach.can_carve for reach in reaches),
    )
