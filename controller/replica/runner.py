"""Carry out the supervisor's actions on the cluster, and tell it what they found."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable

from tidegate.adapters.memory.exhaustion import denied_bytes
from tidegate.adapters.protocol.messages import Knobs
from tidegate.controller.boot.barrier import BootBarrier
from tidegate.controller.boot.phases import Boot, Misfit
from tidegate.controller.boot.settings import BootSettings, Carryover
from tidegate.controller.boot.takeover import take_over
from tidegate.controller.budget.precautions import Precautions, Relaunch, with_doubled_margin
from tidegate.controller.cluster.group import Group
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import EngineFailure, Interrupted, TidegateError
from tidegate.controller.replica import actions, supervisor
from tidegate.controller.replica.actions import Action, BootFailed, CutShort, Done, Failed, Observation, Outcome, Unfit
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setups
from tidegate.controller.replica.standby import StandbyKeeper
from tidegate.controller.replica.turn import Turn
from tidegate.controller.replica.watch import WATCH_EVERY_S, Watcher
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.incidents import DIED, STALLED
from tidegate.controller.state.snapshot import Engine, Room, Site, Sized, State
from tidegate.controller.tuning import readings
from tidegate.controller.tuning.loop import TuningLoop
from tidegate.workers.spec import LaunchSpec, Ports, Succession


@dataclasses.dataclass(frozen=True)
class Gate:
    """What a replica needs of the gateway."""

    now: Callable[[], None]  # tells it the state at once
    drain: Callable[[Callable[[], bool]], None]  # waits until it has no request here, or that function says true
    leave: Callable[[], None] = lambda: None  # waits until no other replica needs this one's workers
    is_needed: Callable[[], bool] = lambda: False  # tells whether another still does
    turn: Turn | None = None  # under `models`


class Runner:
    _group: Group
    _specs: list[LaunchSpec]
    _uses_standby: bool

    def __init__(self, parts: Parts, reservation: Reservation, handover: Handover, setups: Setups, gate: Gate) -> None:
        self._parts = parts
        self._board = parts.board
        self._commands = parts.commands
        self._reservation = reservation
        self._handover = handover
        self._setups = setups
        self._relay = gate
        self._turn = gate.turn
        self._prepared_ns = 0
        history = parts.board.snapshot.history
        self._may_be_misplaced = history.generation > 0 and not history.serving  # as for another config
        self._watcher: Watcher | None = None
        self._booted: Booted | None = None
        self._standby: StandbyKeeper | None = None
        self._takes_over = False  # from the end of a generation until its full standby is launched

    def run(self, on_ready: Callable[[bool], None]) -> TidegateError | None:
        """Supervise to the end, and return the failure, or None after a stop. If this raises, the engine runs on."""
        error = self._supervise(on_ready)
        if error:
            self._withdraw("failed", str(error).partition("\n")[0])
            self._relay.now()  # so that the requests that wait learn why
        elif self._board.snapshot.state != "stopping":
            self._withdraw("stopping", "ending the boot")
        self._parts.save_post_mortem(str(error or ""))
        self._setups.note_stop()
        self._relay.leave()
        self._reservation.remove()
        return error

    def _supervise(self, on_ready: Callable[[bool], None]) -> TidegateError | None:
        board = self._board
        commands = self._commands
        state = supervisor.begin(board.snapshot.history, self._patience_s)
        if state.history.generation and not state.history.serving:
            board.events.add("adopted", "the last controller left no serving engine, so it is launched again")
        while not isinstance(state.action, actions.ShutDown):
            board.post(history=state.history)
            self._handover.save()
            outcome = self._perform(state.action)
            if isinstance(state.action, actions.Announce):
                on_ready(state.action.first)
            ranks = () if isinstance(outcome, Done) else board.snapshot.failed_ranks()
            change = commands.change.is_set()  # a restart is then for the trial that follows
            restart = not change and commands.take_restart()
            cold = restart and commands.take_cold()
            if cold and not state.history.on_trial:
                self._keep(Precautions())
            stop = commands.stop.is_set()
            if isinstance(state.action, actions.Watch):
                self._takes_over = not cold and self._trusts_standby(outcome, restart)
            self._takes_over &= not (stop or change)
            seen = Observation(
                outcome, time.monotonic(), time.time(), stop, restart, ranks, change, cold, self._takes_over
            )
            leaving_reason = self._turn.leaving_reason if self._turn else ""
            seen = dataclasses.replace(
                seen, is_needed=self._relay.is_needed(), leaving_reason=leaving_reason, standbys_refusal=self._refusal()
            )
            state = supervisor.step(dataclasses.replace(state, patience_s=self._patience_s), seen)
            self._note_trouble(outcome, state.action)
        return state.action.error

    def _trusts_standby(self, outcome: Outcome, restart: bool) -> bool:
        """Tell whether the generation ends now, and a full standby can follow it.

        That has the same budget and may have the same weights, so neither must be in doubt. A restart takes changed
        files up, so they are looked at while the engine still serves.
        """
        if self._standby is None or not self._standby.is_full:
            return False
        if isinstance(outcome, Failed):
            return outcome.cause in (DIED, STALLED) and not restart
        if restart:
            return not isinstance(outcome, actions.Silent) and self._standby.is_up_to_date()
        return isinstance(outcome, actions.Leaking)

    def _refusal(self) -> Failed | None:
        refusal = self._standby and self._standby.take_refusal()
        return self._failed(EngineFailure(refusal)) if refusal else None

    def _note_trouble(self, outcome: Outcome, next_action: Action) -> None:
        """A boot that is launched again at once, with something given up, has not failed yet."""
        if isinstance(outcome, BootFailed) and isinstance(next_action, actions.EndEngine) and next_action.failure:
            outcome = outcome.failure
        if isinstance(outcome, Failed | Unfit):
            self._setups.note_trouble(str(outcome.error).partition("\n")[0])

    def _perform(self, action: Action) -> Outcome:
        try:
            match action:
                case actions.Adopt():
                    return self._adopt()
                case actions.Prepare():
                    return self._await_standby() if self._takes_over else self._prepare()
                case actions.Launch():
                    return self._take_over() if self._takes_over else self._launch()
                case actions.Watch():
                    assert self._watcher is not None
                    self._reservation.dismiss_strays()
                    outcome = self._watcher.look()
                    return (
                        self._import_new_config() if self._commands.change.is_set() and outcome == Done() else outcome
                    )
                case actions.Announce():
                    self._announce(action)
                case actions.Drain():
                    self._drain(action)
                case actions.EndEngine():
                    self._end_engine(action)
                case actions.Switch() | actions.Revert():
                    self._change_config(action)
                case actions.Wait():
                    self._wait(action)
                case actions.Rest():
                    self._rest()
        except Interrupted:
            return CutShort()
        except EngineFailure as error:  # any other error is the controller's own, and no reason to end an engine
            return self._failed(error)
        return Done()

    def _import_new_config(self) -> Outcome:
        """Go on watching until the processes of the config that waits have done their imports."""
        wanted, history, commands = self._setups.wanted, self._board.snapshot.history, self._commands
        assert self._watcher is not None and self._standby is not None

        def preflight() -> list[LaunchSpec]:
            group = self._reservation.group(wanted.boot.layout, history.generation + 1)
            precautions = self._parts.lessons.precautions(wanted.boot.memory_fingerprint)
            unheard = EventLog(lambda _: None)
            return wanted.launcher.preflight(group, history.device, precautions, history, unheard, commands.check_stop)

        if wanted.gateway and wanted.standby is not False and wanted.boot.layout == self._settings.layout:
            self._standby.replace(preflight)
        deadline = time.monotonic() + wanted.timeouts.boot_s
        while self._standby.is_importing and time.monotonic() < deadline:
            if commands.stop.is_set() or commands.restart.is_set():
                break
            if (outcome := self._watcher.look()) != Done():
                return outcome
        return Done()

    def _adopt(self) -> Outcome:
        board = self._board
        generation = self._board.snapshot.history.generation
        if self._watcher is None:
            self._use(self._reservation.group(self._settings.layout, generation))
        assert self._watcher is not None
        outcome = self._watcher.await_all()
        if not isinstance(outcome, Done):
            return self._not_adopted_yet(outcome)
        if self._booted is None:
            if (booted := self._handover.restore_boot(generation)) is None:
                return self._not_adopted_yet(actions.Silent("the first worker gives no record of the boot", None))
            self._booted = booted
            board.post(engine=Engine(booted.hellos))
            return self._adopt()  # samples count from now on
        self._handover.save(even_if_unchanged=True)
        self._put_in_service(self._booted, self._group).resume(readings.from_snapshot(board.snapshot))
        board.events.add("adopted", f"took over generation {generation} with no reload")
        return Done()

    def _not_adopted_yet(self, silent: actions.Silent) -> Outcome:
        detail = f"waiting to adopt the running engine: {silent.description}"
        if detail != self._board.snapshot.detail:
            self._board.enter("starting", detail)
        time.sleep(WATCH_EVERY_S)
        return silent

    def _await_standby(self) -> Outcome:
        """If it is not to take over after all, an ordinary launch is prepared next."""
        assert self._standby is not None
        self._takes_over = False
        if self._board.snapshot.history.is_cold:
            return CutShort()
        try:
            self._standby.await_parked(self._commands.check)
        except EngineFailure as error:
            self._board.events.add("standby", f"the standby cannot take over: {self._failed(error).gist}")
            return CutShort()
        self._takes_over = True
        return Done()

    def _prepare(self) -> Outcome:
        board = self._board
        handover = self._handover
        history = self._board.snapshot.history
        launcher = self._setups.current.launcher
        turn = self._turn
        patient = history.generation > 0 and not history.on_trial
        plan = functools.partial(launcher.bundles, history.device)
        board.begin_phase("placement")
        board.post(room=Room())
        try:
            if self._may_be_misplaced:
                self._reservation.fit(plan)
                self._may_be_misplaced = False
            self._reservation.ensure_workers(self._commands, self._say_waiting, patient, plan)
            handover.save(even_if_unchanged=True)  # for workers that are new
            group = self._reservation.group(self._settings.layout, history.generation + 1)
            self._commands.workers = group
            if turn and history.generation and (turn.leaving_reason or not turn.holds_memory):
                self._give_up_memory(group, turn)
            elif history.generation:
                handover.engines = group.clear(handover.engines)
            if turn and not turn.may_launch and self._prepared_ns:  # the first preflight shows mistakes early
                return actions.Unwanted()
            if turn:  # a download may take hours, and the gateway serves no model until it knows the keys
                handover.client_keys = launcher.client_keys(group, history.device)
            self._relay.now()  # the gateway may have to give `listen` up
            specs = launcher.preflight(
                group, history.device, self._precautions, history, board.events, self._commands.check_stop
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
                return actions.Unwanted()
        self._group, self._specs, self._uses_standby = group, specs, isinstance(standby, Ports)
        if isinstance(standby, Ports):
            self._specs = [spec.with_ports(standby) for spec in specs]
            board.events.add("standby", "the standby takes over")
        elif standby:
            board.events.add("standby", f"the standby is not used: {standby}")
        return Done()

    def _say_waiting(self, detail: str) -> None:
        self._board.booting(detail)
        self._setups.note_trouble(detail)
        turn = self._turn
        if turn and turn.holds_memory and turn.has_neighbours and self._watcher:  # they must not wait for its node
            with contextlib.suppress(TidegateError):
                self._give_up_memory(self._group, turn)

    def _launch(self) -> Outcome:
        parts = self._parts
        group = self._group
        handover = self._handover
        handover.engine_listen = self._specs[0].listen.reachable()
        self._use(group)
        parts.save_post_mortem("")  # a host that freezes during the boot leaves nothing later
        history = self._board.snapshot.history
        carryover = Carryover(
            parts.lessons,
            self._precautions,
            parts.profiles,
            history.is_cold,
            parts.pins.values,
            history.misfits,
            self._specs,
        )
        if turn := self._turn:
            carryover = dataclasses.replace(carryover, await_turn=lambda pause: turn.wait(pause, self._staleness))

        def first_knobs(booted: Booted) -> Knobs:
            return self._put_in_service(booted, group).control.knobs

        try:
            handover.engines = tuple(dict.fromkeys((*handover.engines, *group.start(self._specs))))
            handover.engine_key = group.engine_key() if self._specs[0].replica else None
            handover.save()
            settings = self._settings.with_floor(self._specs[0].floor_bytes)
            booted = Boot(settings, carryover, self._board, group, self._commands.check).run(first_knobs)
        except TidegateError as error:
            cause = error.cause if isinstance(error, Relaunch) else error
            return CutShort() if turn and turn.tries_again_after(cause) else self._after_failed_boot(error)
        self._booted = booted
        handover.save_boot(group.generation, booted)
        self._setups.confirm()
        return Done()

    def _staleness(self) -> str:
        """Say why this launch, which has stood by, may differ from one that starts now."""
        for spec, node in zip(self._specs, self._group.inspect(self._specs, self._commands.check_stop), strict=True):
            if spec.origin is None or node.origin is None:
                return "the preflight has not found where its files come from"
            if change := node.origin.change_since(spec.origin, self._prepared_ns):
                return change
            if node.origin.named_files != spec.origin.named_files:
                return "a file that engine_args names has changed"
        return ""

    def _take_over(self) -> Outcome:
        board = self._board
        handover = self._handover
        last = self._booted
        assert last is not None and self._standby is not None
        peak_factor = self._standby.peak_factor
        self._takes_over = False
        board.events.add("standby", "the standby takes over")
        board.post(room=Room(board.snapshot.room.size_bytes))

        def on_start(successions: list[Succession]) -> None:
            elsewhere = [(node, handle) for node, handle in handover.engines if node not in group.addresses]
            handles = (succession.handle for succession in successions)
            handover.engines = (*elsewhere, *zip(group.addresses, handles, strict=True))
            handover.engine_listen = successions[0].listen.reachable()
            handover.engine_key = successions[0].key if board.snapshot.identity.replica else None
            self._use(group, board.snapshot.sized, peak_factor)

        try:
            group = self._reservation.group(self._settings.layout, board.snapshot.history.generation)
            barrier = BootBarrier(board, group, self._settings.timeout_s, self._commands.check)
            self._booted = take_over(
                board, group, barrier, last, lambda booted: self._put_in_service(booted, group).control.knobs, on_start
            )
        except TidegateError as error:
            return BootFailed(self._failed(error), had_kept_weights=True, was_standby=True)
        handover.save_boot(group.generation, self._booted)
        return Done()

    def _after_failed_boot(self, error: TidegateError) -> BootFailed:
        spec = self._specs[0]
        may_have_loaded = self._board.snapshot.phases.running not in ("placement", "imports")
        failure = self._failed(error.cause if isinstance(error, Relaunch | Misfit) else error)
        if isinstance(error, Relaunch):
            self._keep(error.precautions)
        return BootFailed(
            failure,
            precautions=str(error.precautions) if isinstance(error, Relaunch) else "",
            misfit=error.lever if isinstance(error, Misfit) else None,
            had_kept_weights=spec.weights.adopts,
            has_moved_weights=may_have_loaded and not (spec.weights.why_not or spec.weights.adopts),
            was_standby=self._uses_standby,
            had_kept_cache=spec.keep.adopts,
        )

    def _announce(self, action: actions.Announce) -> None:
        site = self._board.snapshot.site
        assert site is not None
        self._relay.now()
        self._board.begin_phase("")
        if "ending" in (phases := self._board.snapshot.phases).seconds and not action.first:
            self._board.events.add("restart", f"the restart took {phases}")
        self._board.enter("ready", f"serving at {site.endpoint}")
        self._parts.tuning.start()
        if self._turn:
            self._turn.is_booting = False
        self._setups.note_serving()
        self._parts.save_post_mortem("")

    def _drain(self, action: actions.Drain) -> None:
        if action.stopping:
            self._withdraw("stopping", "finishing the running requests; Ctrl-C again drops them")
        else:
            self._withdraw("restarting", f"finishing the running requests, as {action.reason or 'the operator asked'}")
        setup = self._setups.current
        if action.gives_way:  # a request that is cut at the end of every turn would never finish
            latest = time.monotonic() + setup.bounds.hold_s / 2
            self._relay.drain(lambda: self._commands.stop.is_set() or time.monotonic() >= latest)
        deadline = time.monotonic() + self._board.snapshot.identity.drain_s

        def is_over() -> bool:
            return self._commands.hurry.is_set() or time.monotonic() >= deadline

        self._relay.drain(is_over)
        has_writes = "prefix_cache.disk.path" in setup.identity.settings
        if not self._takes_over and (has_writes or not action.gives_way):  # or another model waits
            self._reservation.drain(is_over)

    def _end_engine(self, action: actions.EndEngine) -> None:
        for kind, message in (("failure", action.failure), ("warning", action.warning)):
            if message:
                self._board.events.add(kind, message)
        if action.doubles_margin:
            self._double_margin(denied_bytes(action.failure))
        self._withdraw("restarting" if self._board.snapshot.history.has_served else "starting", action.detail)
        if not self._takes_over:  # the workers then end it themselves, and the post-mortem follows the takeover
            self._reservation.stop_engines()
            self._parts.save_post_mortem("")
        if turn := self._turn:
            if turn.has_neighbours and (turn.is_booting or action.wait_s):  # they must not wait for its next launch
                with contextlib.suppress(TidegateError):
                    self._give_up_memory(self._group, turn)
            turn.is_booting = False

    def _give_up_memory(self, group: Group, turn: Turn) -> None:
        try:
            group.close()
            self._handover.engines = group.clear(self._handover.engines)
        finally:  # what a lost worker holds counts like any other process's memory
            turn.note_empty()

    def _change_config(self, action: actions.Switch | actions.Revert) -> None:
        if isinstance(action, actions.Switch):
            self._end_engine(actions.EndEngine("launching with the new config"))
            self._setups.switch()
        else:
            failure = f"the new config did not boot: {action.cause}"
            self._end_engine(actions.EndEngine("going back to the last config", failure=failure))
            self._setups.revert(action.cause)
        if self._turn and self._turn.has_neighbours:  # what it has held says nothing of the other config
            self._turn.leave("its config changes")
        self._board.post(site=None, sized=None)
        self._may_be_misplaced = True

    def _wait(self, action: actions.Wait) -> None:
        if action.detail:
            self._board.booting(action.detail)
        deadline = time.monotonic() + action.seconds
        while time.monotonic() < deadline:
            self._commands.check()
            time.sleep(WATCH_EVERY_S)

    def _rest(self) -> None:
        assert self._turn is not None
        self._board.begin_phase("")
        self._board.enter("idle", "it boots for its next request")
        while not self._turn.may_launch:
            self._commands.check()
            time.sleep(WATCH_EVERY_S / 2)

    def _use(self, group: Group, sized: Sized | None = None, peak_factor: int = 1) -> None:
        launcher = self._setups.current.launcher
        listen = self._handover.engine_listen
        assert listen is not None
        self._board.post(site=Site(tuple(group.addresses), launcher.endpoint(group, listen), listen), sized=sized)
        self._group = self._commands.workers = group
        self._standby = StandbyKeeper(self._board, group, lambda: self._setups.current.standby, peak_factor)
        self._watcher = Watcher(
            self._board,
            group,
            lambda: self._setups.current.timeouts,
            lambda: launcher.engine_answers(self._reservation, listen),
            self._standby.tend,
        )

    def _put_in_service(self, booted: Booted, group: Group) -> TuningLoop:
        """Publish what a boot has found and open its tuning, whether this controller or an earlier one ran it."""
        kv_tokens = {rank: confirmed.kv_tokens for rank, confirmed in booted.confirmations.items()}
        sized = Sized(booted.budget, booted.report, booted.report_path) if booted.budget and booted.report else None
        self._board.post(
            engine=Engine(booted.hellos, kv_tokens, booted.context_tokens, booted.capabilities), sized=sized
        )
        return self._parts.tuning.open(group, booted)

    def _withdraw(self, state: State, detail: str) -> None:
        self._parts.tuning.close()
        if state == "restarting":
            self._board.begin_phase("ending")
        self._board.withdraw("idle" if state != "failed" and self._board.snapshot.is_idle else state, detail)
        self._handover.save()

    def _double_margin(self, failed_bytes: int) -> None:
        if budget := self._board.snapshot.budget:
            self._keep(with_doubled_margin(self._precautions, budget.ranks[0].total_bytes, failed_bytes))

    def _keep(self, precautions: Precautions) -> None:
        self._parts.lessons.keep(self._settings.memory_fingerprint, precautions)

    def _failed(self, error: TidegateError) -> Failed:
        return Failed(error, self._board.events.scrub(str(error)).partition("\n")[0])

    @property
    def _settings(self) -> BootSettings:
        return self._setups.current.boot

    @property
    def _patience_s(self) -> float:
        return self._setups.current.timeouts.stall_s / 2

    @property
    def _precautions(self) -> Precautions:
        return self._parts.lessons.precautions(self._settings.memory_fingerprint)
