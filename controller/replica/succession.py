"""Have a full standby follow a generation, in place of an ordinary launch."""

import time

from tidegate.controller.boot.barrier import BootBarrier
from tidegate.controller.boot.takeover import take_over
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import EngineFailure, TidegateError
from tidegate.controller.replica.actions import BootFailed, CutShort, Done, Failed, Leaking, Outcome
from tidegate.controller.replica.generation import Generation
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setups
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.incidents import DIED, STALLED
from tidegate.controller.state.snapshot import Room
from tidegate.workers.spec import LaunchSpec, Succession


class Successor:
    def __init__(
        self, parts: Parts, reservation: Reservation, handover: Handover, setups: Setups, generation: Generation
    ) -> None:
        self._parts = parts
        self._board = parts.board
        self._commands = parts.commands
        self._reservation = reservation
        self._handover = handover
        self._setups = setups
        self._generation = generation
        self.takes_over = False  # from the end of a generation until its full standby is launched

    def decide(self, outcome: Outcome, restart: bool, change: bool) -> None:
        """After a look at the generation, settle whether that ends now, with a full standby to follow it.

        That has the same budget and may have the same weights, so neither must be in doubt. A restart takes up changed
        files and freed memory, so those are looked at while the engine still serves.
        """
        standby = self._generation.standby
        if standby is None or not standby.is_full:
            self.takes_over = False
        elif isinstance(outcome, Failed):
            self.takes_over = outcome.cause in (DIED, STALLED) and not restart
        elif isinstance(outcome, Done | Leaking) and restart:
            self.takes_over = standby.is_up_to_date()
        else:
            self.takes_over = isinstance(outcome, Leaking) or (change and isinstance(outcome, Done))

    def reconsider(self, restart: bool, change: bool) -> None:
        """Let no standby take over that has another config than the next generation must have."""
        standby = self._generation.standby
        has_new_config = standby is not None and standby.is_replaced
        is_unwanted = restart if has_new_config else change  # a restart aborts a new config
        if is_unwanted:
            self.takes_over = False

    def take_refusal(self) -> Failed | None:
        standby = self._generation.standby
        refusal = standby and standby.take_refusal()
        return self._generation.failed(EngineFailure(refusal)) if refusal else None

    def stand_by_new_config(self) -> Outcome:
        """Go on watching, until the config that waits for its trial has got as far as it can beside this generation."""
        current, wanted = self._setups.current, self._setups.wanted
        history, commands, standby = self._board.snapshot.history, self._commands, self._generation.standby
        assert standby is not None

        def preflight() -> list[LaunchSpec]:
            group = self._reservation.group(wanted.boot.layout, history.generation + 1)
            precautions = self._parts.lessons.precautions(wanted.boot.memory_fingerprint)
            unheard = EventLog(lambda _: None)
            return wanted.launcher.preflight(group, history.device, precautions, history, unheard, commands.check_stop)

        if wanted.gateway and wanted.standby is not False and wanted.boot.layout == current.boot.layout:
            self._setups.pass_lessons_on()
            standby.replace(preflight, "" if self._setups.keeps_ranks else "the new config needs a budget of its own")
        deadline = time.monotonic() + wanted.timeouts.boot_s
        while standby.is_replacing and time.monotonic() < deadline:
            if commands.stop.is_set() or commands.restart.is_set():
                break
            if (outcome := self._generation.look()) != Done():
                return outcome
        return Done()

    def await_standby(self, shares_endpoint: bool) -> Outcome:
        """If it is not to take over after all, an ordinary launch is prepared next."""
        generation, history = self._generation, self._board.snapshot.history
        assert generation.standby is not None
        self.takes_over = False
        if history.is_cold:
            return CutShort()
        try:
            generation.standby.await_parked(self._commands.check)
            if shares_endpoint and history.on_trial:
                self._handover.client_keys = self._setups.current.launcher.client_keys(generation.group, history.device)
        except EngineFailure as error:
            self._board.events.add("standby", f"the standby cannot take over: {generation.failed(error).gist}")
            return CutShort()
        self.takes_over = True
        return Done()

    def take_over(self) -> Outcome:
        board = self._board
        handover = self._handover
        generation = self._generation
        last, settings = generation.booted, self._setups.current.boot
        assert last is not None and generation.standby is not None
        peak_factor = generation.standby.peak_factor
        self.takes_over = False
        board.events.add("standby", "the standby takes over")
        board.post(room=Room(board.snapshot.room.size_bytes))

        def on_start(successions: list[Succession]) -> None:
            elsewhere = [(node, handle) for node, handle in handover.engines if node not in group.addresses]
            handles = (succession.handle for succession in successions)
            handover.engines = (*elsewhere, *zip(group.addresses, handles, strict=True))
            handover.engine_listen = successions[0].listen.reachable()
            handover.engine_key = successions[0].key if board.snapshot.identity.replica else None
            generation.begin(group, board.snapshot.sized, peak_factor)

        try:
            group = generation.group = self._reservation.group(settings.layout, board.snapshot.history.generation)
            barrier = BootBarrier(board, group, settings.timeout_s, self._commands.check)
            booted = take_over(
                board, group, barrier, last, lambda booted: generation.put_in_service(booted).control.knobs, on_start
            )
        except TidegateError as error:
            return BootFailed(generation.failed(error), had_kept_weights=True, was_standby=True)
        generation.finish_boot(booted)
        return Done()
