"""Carry out the supervisor's actions on the cluster, and tell it what they found."""

import dataclasses
import time
from collections.abc import Callable

from tidegate.adapters.memory.exhaustion import denied_bytes
from tidegate.controller.budget.precautions import Precautions, with_doubled_margin
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import EngineFailure, Interrupted, TidegateError
from tidegate.controller.replica import actions, supervisor
from tidegate.controller.replica.actions import Action, BootFailed, CutShort, Done, Failed, Observation, Outcome, Unfit
from tidegate.controller.replica.generation import Generation
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.launching import Launching
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setups
from tidegate.controller.replica.sleeping import Nap
from tidegate.controller.replica.succession import Successor
from tidegate.controller.replica.turn import Turn
from tidegate.controller.replica.watch import WATCH_EVERY_S
from tidegate.controller.state.snapshot import State


@dataclasses.dataclass(frozen=True)
class Gate:
    """What a replica needs of the gateway."""

    now: Callable[[], None]  # tells it the state at once
    drain: Callable[[Callable[[], bool]], None]  # waits until it has no request here, or that function says true
    leave: Callable[[], None] = lambda: None  # waits until no other replica needs this one's workers
    is_needed: Callable[[], bool] = lambda: False  # tells whether another still does
    turn: Turn | None = None  # under `models`


class Runner:
    def __init__(self, parts: Parts, reservation: Reservation, handover: Handover, setups: Setups, gate: Gate) -> None:
        self._parts = parts
        self._board = parts.board
        self._commands = parts.commands
        self._reservation = reservation
        self._handover = handover
        self._setups = setups
        self._relay = gate
        self._turn = gate.turn
        self._generation = Generation(parts, reservation, handover, setups)
        self._launching = Launching(parts, reservation, handover, setups, self._generation, gate.turn)
        self._successor = Successor(parts, reservation, handover, setups, self._generation)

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
        state = supervisor.begin(board.snapshot.history, self._patience_s)
        if state.history.generation and not state.history.serving:
            board.events.add("adopted", "the last controller left no serving engine, so it is launched again")
        while not isinstance(state.action, actions.ShutDown):
            board.post(history=state.history)
            self._handover.save()
            outcome = self._perform(state.action)
            if isinstance(state.action, actions.Announce):
                on_ready(state.action.first)
            seen = self._observe(state.action, outcome, state.history.on_trial)
            state = supervisor.step(dataclasses.replace(state, patience_s=self._patience_s), seen)
            self._note_trouble(outcome, state.action)
        return state.action.error

    def _observe(self, action: Action, outcome: Outcome, on_trial: bool) -> Observation:
        """Add to an action's outcome what the operator and the other replicas have asked for meanwhile."""
        commands, successor = self._commands, self._successor
        ranks = () if isinstance(outcome, Done) else self._board.snapshot.failed_ranks()
        change = commands.change.is_set()  # a restart is then for the trial that follows
        restart = not change and commands.take_restart()
        cold = restart and commands.take_cold()
        if cold and not on_trial:
            self._launching.keep(Precautions())
        stop = commands.stop.is_set()
        if stop or cold:
            successor.takes_over = False
        elif isinstance(action, actions.Watch):
            successor.decide(outcome, restart, change)
        successor.reconsider(restart, change)
        return Observation(
            outcome,
            now=time.monotonic(),
            time=time.time(),
            stop=stop,
            restart=restart,
            ranks=ranks,
            change=change,
            cold=cold,
            takes_over=successor.takes_over,
            is_needed=self._relay.is_needed(),
            leaving_reason=self._turn.leaving_reason if self._turn else "",
            standbys_refusal=successor.take_refusal(),
        )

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
                    return self._generation.adopt()
                case actions.Prepare() if self._successor.takes_over:
                    return self._successor.await_standby(shares_endpoint=self._turn is not None)
                case actions.Prepare():
                    return self._launching.prepare(self._relay.now)
                case actions.Launch():
                    return self._successor.take_over() if self._successor.takes_over else self._launching.launch()
                case actions.Watch():
                    return self._watch()
                case actions.Announce():
                    self._announce(action)
                case actions.Drain():
                    return self._drain(action)
                case actions.Sleep():
                    assert self._turn is not None
                    return Nap(self._parts, self._generation, self._turn, self._setups.current.timeouts).take()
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
            return self._generation.failed(error)
        return Done()

    def _watch(self) -> Outcome:
        self._reservation.dismiss_strays()
        outcome = self._generation.look()
        if self._commands.change.is_set() and outcome == Done():
            return self._successor.stand_by_new_config()
        return outcome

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

    def _drain(self, action: actions.Drain) -> Outcome:
        if action.stopping:
            self._withdraw("stopping", "finishing the running requests; Ctrl-C again drops them")
        else:
            self._withdraw("restarting", f"finishing the running requests, as {action.reason or 'the operator asked'}")
        setup = self._setups.current
        if action.gives_way:  # a request that is cut at the end of every turn would never finish
            latest = time.monotonic() + setup.bounds.hold_s / 2
            self._relay.drain(lambda: self._commands.stop.is_set() or time.monotonic() >= latest)
            if self._turn and self._turn.may_sleep and time.monotonic() < latest:
                return actions.MaySleep()
        deadline = time.monotonic() + self._board.snapshot.identity.drain_s

        def is_over() -> bool:
            return self._commands.hurry.is_set() or time.monotonic() >= deadline

        self._relay.drain(is_over)
        has_writes = "prefix_cache.disk.path" in setup.identity.settings
        if not self._successor.takes_over and (has_writes or not action.gives_way):  # or another model waits
            self._reservation.drain(is_over)
        return Done()

    def _end_engine(self, action: actions.EndEngine) -> None:
        for kind, message in (("failure", action.failure), ("warning", action.warning)):
            if message:
                self._board.events.add(kind, message)
        if action.doubles_margin:
            self._double_margin(denied_bytes(action.failure))
        self._withdraw("restarting" if self._board.snapshot.history.has_served else "starting", action.detail)
        # In a takeover the workers end it themselves, and the post-mortem follows that.
        if not self._successor.takes_over:
            self._reservation.stop_engines()
            self._parts.save_post_mortem("")
        if turn := self._turn:
            if turn.is_booting or action.wait_s:
                self._launching.leave_memory_to_neighbours()
            turn.is_booting = False

    def _change_config(self, action: actions.Switch | actions.Revert) -> None:
        if isinstance(action, actions.Switch):
            self._end_engine(actions.EndEngine("launching with the new config"))
            self._setups.switch()
        else:
            failure = f"the new config did not boot: {action.cause}"
            self._successor.takes_over = False
            self._end_engine(actions.EndEngine("going back to the last config", failure=failure))
            self._setups.revert(action.cause)
        if self._turn and self._turn.has_neighbours:  # what it has held says nothing of the other config
            self._turn.leave("its config changes")
        if not self._successor.takes_over:
            self._board.post(site=None, sized=None)
        self._launching.may_be_misplaced = True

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

    def _withdraw(self, state: State, detail: str) -> None:
        self._parts.tuning.close()
        if state == "restarting":
            self._board.begin_phase("ending")
        self._board.withdraw("idle" if state != "failed" and self._board.snapshot.is_idle else state, detail)
        self._handover.save()

    def _double_margin(self, failed_bytes: int) -> None:
        if budget := self._board.snapshot.budget:
            total_bytes = budget.ranks[0].total_bytes
            self._launching.keep(with_doubled_margin(self._launching.precautions, total_bytes, failed_bytes))

    @property
    def _patience_s(self) -> float:
        return self._setups.current.timeouts.stall_s / 2
