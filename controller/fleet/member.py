"""One replica of the fleet: its supervisor in a thread, and what the fleet has asked of it."""

import dataclasses
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.config.changes import Revision
from tidegate.controller.config.entries import base_of, index_of
from tidegate.controller.errors import TidegateError
from tidegate.controller.fleet import table
from tidegate.controller.fleet.promises import Promise
from tidegate.controller.fleet.roster import label_of
from tidegate.controller.fleet.step import Phase, Replica
from tidegate.controller.replica.front import Front
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.runner import Gate, Runner
from tidegate.controller.replica.setups import Setup, Setups
from tidegate.controller.replica.turn import Turn


@dataclasses.dataclass(frozen=True)
class _Restart:
    """A restart that is pending. It is owed until the supervisor is asked, and over once a later generation serves."""

    is_cold: bool
    asked_generation: int | None = None

    @property
    def is_owed(self) -> bool:
        return self.asked_generation is None


class Member:
    def __init__(self, number: int, parts: Parts, reservation: Reservation, handover: Handover, setup: Setup) -> None:
        self.number = number
        self.parts = parts
        self.reservation = reservation
        self.handover = handover
        self.setups = Setups(setup, parts, handover)
        self.ending: Future[TidegateError | None] = Future()  # an exception in it is the controller's own
        self.promises: dict[int, Promise] = {}  # by rank
        self.refused: Revision | None = None
        self._trial: Future[None] | None = None
        self._tried: Revision | None = None  # what it refuses if that fails
        self._restart: _Restart | None = None
        self.turn = Turn(parts.board) if setup.listing else None
        self.follows_failure = False  # the last of its number has given up
        self.ended_at: float | None = None
        parts.pins.on_change = handover.save

    def start(self, gate: Gate, on_ready: Callable[[bool], None]) -> None:
        runner: Front | Runner
        if self.is_front:
            runner = Front(self.parts, self.reservation, self.handover, self.setups, gate)
        else:
            gate = dataclasses.replace(gate, turn=self.turn)
            runner = Runner(self.parts, self.reservation, self.handover, self.setups, gate)

        def supervise() -> None:
            try:
                self.ending.set_result(runner.run(on_ready))
            except BaseException as error:
                self.ending.set_exception(error)

        threading.Thread(target=supervise, name=f"replica {self.number}", daemon=True).start()

    def change(self, setup: Setup, lifted_pins: Collection[str]) -> "Future[None]":
        self._take_restart()  # it would abort the trial
        self._tried = setup.revision
        self._trial = self.setups.try_out(setup, lifted_pins)
        return self._trial

    def abort_trial(self, is_cold: bool) -> None:
        """That says nothing against its config."""
        self._tried = None
        self.parts.commands.ask_restart(is_cold)

    def take_failed_trial(self) -> BaseException | None:
        """Return, once, why its last change has failed."""
        if self._trial is None or not self._trial.done():
            return None
        error = self._trial.exception()
        self._trial = None
        if error:
            self.refused = self._tried
        return error

    def owe_restart(self, is_cold: bool) -> None:
        """The fleet calls `restart` when its turn has come. One that is restarting already begins anew at once."""
        pending = self._restart
        self._restart = _Restart(is_cold or (pending is not None and pending.is_cold))
        if pending and not pending.is_owed:
            self.restart()

    def restart(self) -> None:
        """Ask the supervisor for the restart that is owed."""
        assert self._restart is not None
        self._restart = _Restart(self._restart.is_cold, self.parts.board.snapshot.history.generation)
        self.parts.commands.ask_restart(self._restart.is_cold)

    def put_off_restart(self) -> None:
        """One that has not begun is owed again. One that has is no longer waited for, since it may never end."""
        self._restart = self._take_restart()

    def _take_restart(self) -> _Restart | None:
        """Clear the pending restart, also from the supervisor's commands. Return it if it has not begun."""
        pending, self._restart = self._restart, None
        owed = pending if pending and pending.is_owed else None
        commands = self.parts.commands
        if commands.take_restart():
            return _Restart(commands.take_cold() or (owed is not None and owed.is_cold))
        return owed

    @property
    def base(self) -> int:
        """The number of its model's first replica."""
        return base_of(self.number)

    @property
    def is_front(self) -> bool:
        return bool(self.setups.current.identity.models)

    @property
    def label(self) -> str:
        return label_of(self.setups.current.identity)

    @property
    def seen(self) -> Replica:
        phase = self.phase  # first, since it may end the restart
        owes_restart = self._restart is not None and self._restart.is_owed
        return Replica(index_of(self.number), self.setups.confirmed.revision, phase, self.refused, owes_restart)

    @property
    def phase(self) -> Phase:
        now = self.parts.board.snapshot
        serves = now.history.serving and now.state == "ready"
        if self.parts.commands.stop.is_set():
            return Phase.RETIRING
        if self.ending.done():
            return Phase.FAILED
        if self.is_front:
            return Phase.SERVING
        if self._trial is not None:
            return Phase.CHANGING
        if self.turn and not self.turn.is_wanted:
            if self._take_restart() and self.turn.may_sleep:
                self.turn.leave("the operator has asked for a restart")
            return Phase.RESTING
        if self._restart and self._restart.asked_generation is not None:
            if not serves or now.history.generation <= self._restart.asked_generation:
                return Phase.CHANGING
            self._restart = None
        if serves:
            return Phase.SERVING
        return Phase.DOWN if now.history.has_served else Phase.BOOTING

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    @property
    def entry(self) -> table.Entry:
        now = self.parts.board.snapshot  # first, so that a launch never shows as serving with the keys of the last
        return table.Entry(self.number, now, self.setups.current, self.handover.engine_key, self.handover.client_keys)
