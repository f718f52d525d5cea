"""The generation that boots or serves: its workers, its watch, its standby, and what its boot has found."""

import time

from tidegate.controller.cluster.group import Group
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import TidegateError
from tidegate.controller.replica.actions import Done, Failed, Outcome, Silent
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setups
from tidegate.controller.replica.standby import StandbyKeeper
from tidegate.controller.replica.watch import WATCH_EVERY_S, Watcher
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.snapshot import Engine, Site, Sized
from tidegate.controller.tuning import readings
from tidegate.controller.tuning.loop import TuningLoop


class Generation:
    """One object stands for each generation of a replica in turn."""

    group: Group

    def __init__(self, parts: Parts, reservation: Reservation, handover: Handover, setups: Setups) -> None:
        self._parts = parts
        self._board = parts.board
        self._reservation = reservation
        self._handover = handover
        self._setups = setups
        self.watcher: Watcher | None = None
        self.standby: StandbyKeeper | None = None
        self.booted: Booted | None = None

    def begin(self, group: Group, sized: Sized | None = None, peak_factor: int = 1) -> None:
        """Stand for the generation that those workers run."""
        launcher = self._setups.current.launcher
        listen = self._handover.engine_listen
        assert listen is not None
        self._board.post(site=Site(tuple(group.addresses), launcher.endpoint(group, listen), listen), sized=sized)
        self.group = self._parts.commands.workers = group
        self.standby = StandbyKeeper(self._board, group, lambda: self._setups.current.standby, peak_factor)
        self.watcher = Watcher(
            self._board,
            group,
            lambda: self._setups.current.timeouts,
            lambda: launcher.engine_answers(self._reservation, listen),
            self.standby.tend,
        )

    def put_in_service(self, booted: Booted) -> TuningLoop:
        """Publish what a boot has found and open its tuning, whether this controller or an earlier one ran it."""
        kv_tokens = {rank: confirmed.kv_tokens for rank, confirmed in booted.confirmations.items()}
        sized = Sized(booted.budget, booted.report, booted.report_path) if booted.budget and booted.report else None
        self._board.post(
            engine=Engine(booted.hellos, kv_tokens, booted.context_tokens, booted.capabilities), sized=sized
        )
        return self._parts.tuning.open(self.group, booted)

    def finish_boot(self, booted: Booted) -> None:
        """Store the boot for the next controller, with the config that it has proven."""
        self.booted = booted
        self._handover.save_boot(self.group.generation, booted)
        self._setups.confirm()

    def look(self) -> Outcome:
        assert self.watcher is not None
        return self.watcher.look()

    def adopt(self) -> Outcome:
        """Take over the generation that the last controller has left serving."""
        board = self._board
        number = board.snapshot.history.generation
        if self.watcher is None:
            self.begin(self._reservation.group(self._setups.current.boot.layout, number))
        assert self.watcher is not None
        outcome = self.watcher.await_all()
        if not isinstance(outcome, Done):
            return self._not_adopted_yet(outcome)
        if self.booted is None:
            if (booted := self._handover.restore_boot(number)) is None:
                return self._not_adopted_yet(Silent("the first worker gives no record of the boot", None))
            self.booted = booted
            board.post(engine=Engine(booted.hellos))
            return self.adopt()  # samples count from now on
        self._handover.save(even_if_unchanged=True)
        self.put_in_service(self.booted).resume(readings.from_snapshot(board.snapshot))
        board.events.add("adopted", f"took over generation {number} with no reload")
        return Done()

    def failed(self, error: TidegateError) -> Failed:
        return Failed(error, self._board.events.scrub(str(error)).partition("\n")[0])

    def _not_adopted_yet(self, silent: Silent) -> Outcome:
        detail = f"waiting to adopt the running engine: {silent.description}"
        if detail != self._board.snapshot.detail:
            self._board.enter("starting", detail)
        time.sleep(WATCH_EVERY_S)
        return silent
