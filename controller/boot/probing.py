"""Have the ranks run the steps that the controller chooses: the probe and the rehearsal."""

from collections.abc import Callable, Mapping

from tidegate.adapters.protocol.messages import Measurement, ProbeShape, Probing, Proceed
from tidegate.controller.boot.barrier import BootBarrier
from tidegate.controller.budget.shares import shares
from tidegate.controller.errors import EngineFailure
from tidegate.controller.state.events import EventLog


class Prober:
    def __init__(self, barrier: BootBarrier, events: EventLog, floor_bytes: int) -> None:
        self._barrier, self._events, self._floor_bytes = barrier, events, floor_bytes
        self.running: Measurement | None = None  # with the room that the tightest rank has for it
        self.requests = 0  # the widest batch that the engine can run

    def run(self, choose: Callable[[Mapping[int, Probing]], ProbeShape | None]) -> dict[int, Probing]:
        """Returns what each rank has measured."""
        while True:
            probings = self._barrier.gather(Probing)
            self.running, self.requests = None, min(probing.reach.requests for probing in probings.values())
            self._check_last_step(probings)
            if (shape := choose(probings)) is None:
                self._barrier.answer(Proceed())
                return probings
            split = shares({rank: probing.reading for rank, probing in probings.items()}, self._floor_bytes)
            room_bytes = min(share.free_bytes for share in split.values())
            self.running = Measurement(shape, room_bytes, room_bytes, 0)
            self._barrier.answer(shape)

    def _check_last_step(self, probings: Mapping[int, Probing]) -> None:
        """If only some ranks could not run it, they no longer agree on the order of their collectives."""
        failed = {rank: c.measured[-1] for rank, c in probings.items() if c.measured and c.measured[-1].error}
        for rank, step in list(failed.items())[:1]:
            if len(failed) < len(probings):
                raise EngineFailure(f"rank {rank}: the probe of {step.shape} failed: {step.error}")
            said = f"the engine could not run a probe of {step.shape}, so real steps will show that cost"
            self._events.add("warning", f"{said}: {step.error.splitlines()[0]}")
