"""An ordinary launch: have the workers and the nodes ready, start the engine, and boot it."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable

from tidegate.controller.boot.phases import Boot, Misfit
from tidegate.controller.boot.settings import Carryover
from tidegate.controller.budget.precautions import Precautions, Relaunch
from tidegate.controller.cluster.group import Group
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import TidegateError
from tidegate.controller.replica.actions import BootFailed, CutShort, Done, Outcome, Unfit, Unwanted
from tidegate.controller.replica.generation import Generation
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setups
from tidegate.controller.replica.turn import Turn
from tidegate.controller.state.snapshot import Room
from tidegate.workers.spec import LaunchSpec, Ports


class Launching:
    """`prepare` finds what `launch` starts."""

    _group: Group
    _specs: list[LaunchSpec]
    _uses_standby: bool

    def __init__(
        self,
        parts: Parts,
        reservation: Reservation,
        handover: Handover,
        setups: Setups,
        generation: Generation,
        turn: Turn | None,
    ) -> None:
        self._parts = parts
        self._board = parts.board
        self._commands = parts.commands
        self._reservation = reservation
        self._handover = handover
        self._setups = setups
        self._generation = generation
        self._turn = turn
        self._prepared_ns = 0
        history = parts.board.snapshot.history
        self.may_be_misplaced = history.generation > 0 and not history.serving  # as for another config

    @property
    def precautions(self) -> Precautions:
        return self._parts.lessons.precautions(self._setups.current.boot.memory_fingerprint)

    def keep(self, precautions: Precautions) -> None:
        self._parts.lessons.keep(self._setups.current.boot.memory_fingerprint, precautions)

    def prepare(self, tell_gateway: Callable[[], None]) -> Outcome:
        board = self._board
        handover = self._handover
        history = board.snapshot.history
        launcher = self._setups.current.launcher
        turn = self._turn
        board.begin_phase("placement")
        board.post(room=Room())
        try:
            group = self._cleared_workers()
            if turn and not turn.may_launch and self._prepared_ns:  # the first preflight shows mistakes early
                return Unwanted()
            if turn:  # a download may take hours, and the gateway serves no model until it knows the keys
                handover.client_keys = launcher.client_keys(group, history.device)
            tell_gateway()  # it may have to give `listen` up
            specs = launcher.preflight(
                group, history.device, self.precautions, history, board.events, self._commands.check_stop
            )
            if turn:  # another image may have been pulled meanwhile
                handover.client_keys = launcher.client_keys(group, history.device)
            follows = history.has_ended_for_wrong_answers
            specs = [
                dataclasses.replace(spec, follows_wrong_answers=follows, is_cold=history.is_cold) for spec in specs
            ]
            standby = group.standby_for(specs) if history.has_served else ""
        except TidegateError as error:
            if turn and turn.holds_memory and turn.has_neighbours:
                turn.leave("it cannot launch")
            return Unfit(error)
        if turn:
            self._prepared_ns = time.time_ns()
            if not turn.may_launch:
                return Unwanted()
        self._group, self._specs, self._uses_standby = group, specs, isinstance(standby, Ports)
        if isinstance(standby, Ports):
            self._specs = [spec.with_ports(standby) for spec in specs]
            board.events.add("standby", "the standby takes over")
        elif standby:
            board.events.add("standby", f"the standby is not used: {standby}")
        return Done()

    def launch(self) -> Outcome:
        parts = self._parts
        group = self._group
        handover = self._handover
        handover.engine_listen = self._specs[0].listen.reachable()
        self._generation.begin(group)
        parts.save_post_mortem("")  # a host that freezes during the boot leaves nothing later
        history = self._board.snapshot.history
        carryover = Carryover(
            parts.lessons,
            self.precautions,
            parts.profiles,
            history.is_cold,
            parts.pins.values,
            history.misfits,
            self._specs,
        )
        if turn := self._turn:
            carryover = dataclasses.replace(carryover, await_turn=lambda pause: turn.wait(pause, self._staleness))
        try:
            handover.engines = tuple(dict.fromkeys((*handover.engines, *group.start(self._specs))))
            handover.engine_key = group.engine_key() if self._specs[0].replica else None
            handover.save()
            settings = self._setups.current.boot.with_floor(self._specs[0].floor_bytes)
            boot = Boot(settings, carryover, self._board, group, self._commands.check)
            booted = boot.run(lambda booted: self._generation.put_in_service(booted).control.knobs)
        except TidegateError as error:
            cause = error.cause if isinstance(error, Relaunch) else error
            return CutShort() if turn and turn.tries_again_after(cause) else self._after_failed_boot(error)
        self._generation.finish_boot(booted)
        return Done()

    def leave_memory_to_neighbours(self) -> None:
        """Give up the memory that other models share, if there are any, so that they do not wait for this one."""
        if self._turn and self._turn.has_neighbours and self._generation.watcher:
            with contextlib.suppress(TidegateError):
                self._give_up_memory(self._generation.group, self._turn)

    def _cleared_workers(self) -> Group:
        """Return the next generation's workers, once all are there and the last one's processes are gone."""
        history, handover, turn = self._board.snapshot.history, self._handover, self._turn
        plan = functools.partial(self._setups.current.launcher.bundles, history.device)
        if self.may_be_misplaced:
            self._reservation.fit(plan)
            self.may_be_misplaced = False
        is_patient = history.generation > 0 and not history.on_trial
        self._reservation.ensure_workers(self._commands, self._say_waiting, is_patient, plan)
        handover.save(even_if_unchanged=True)  # for workers that are new
        group = self._reservation.group(self._setups.current.boot.layout, history.generation + 1)
        self._commands.workers = group
        if turn and history.generation and (turn.leaving_reason or not turn.holds_memory):
            self._give_up_memory(group, turn)
        elif history.generation:
            handover.engines = group.clear(handover.engines)
        return group

    def _say_waiting(self, detail: str) -> None:
        self._board.booting(detail)
        self._setups.note_trouble(detail)
        if self._turn and self._turn.holds_memory:
            self.leave_memory_to_neighbours()

    def _give_up_memory(self, group: Group, turn: Turn) -> None:
        try:
            group.close()
            self._handover.engines = group.clear(self._handover.engines)
        finally:  # what a lost worker holds counts like any other process's memory
            turn.note_empty()

    def _staleness(self) -> str:
        """Say why this launch, which has stood by, may differ from one that starts now."""
        for spec, node in zip(self._specs, self._group.inspect(self._specs, self._commands.check_stop), strict=True):
            if change := spec.change_in_files(node.origin, self._prepared_ns):
                return change
        return ""

    def _after_failed_boot(self, error: TidegateError) -> BootFailed:
        spec = self._specs[0]
        may_have_loaded = self._board.snapshot.phases.running not in ("placement", "imports")
        failure = self._generation.failed(error.cause if isinstance(error, Relaunch | Misfit) else error)
        if isinstance(error, Relaunch):
            self.keep(error.precautions)
        return BootFailed(
            failure,
            precautions=str(error.precautions) if isinstance(error, Relaunch) else "",
            misfit=error.lever if isinstance(error, Misfit) else None,
            had_kept_weights=spec.weights.adopts,
            has_moved_weights=may_have_loaded and not (spec.weights.why_not or spec.weights.adopts),
            was_standby=self._uses_standby,
            had_kept_cache=spec.keep.adopts,
        )
