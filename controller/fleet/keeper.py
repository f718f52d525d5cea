"""Carry out the fleet's steps, from the first boot to the stop."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from tidegate.controller.errors import TidegateError
from tidegate.controller.fleet import promises, step, table
from tidegate.controller.fleet.leftovers import Leftovers
from tidegate.controller.fleet.member import Member
from tidegate.controller.fleet.relay import Relay
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.fleet.step import Decision, Phase, Verb
from tidegate.controller.replica.runner import Gate
from tidegate.controller.replica.setups import Setup
from tidegate.controller.tuning.pins import Values, reverted
from tidegate.workers.spec import AgentHandle

STEP_EVERY_S = 0.25

Enlist = Callable[[int, Setup, Values], Member]  # makes that replica with those pins, or takes over the one that runs


@dataclass(frozen=True)
class Target:
    """A config for the whole fleet, and the way to it."""

    setup_of: Callable[[int], Setup]  # it gives the same object for the same replica
    wanted: step.Wanted
    lifted_pins: Collection[str] = ()


@dataclass
class _Rollout:
    target: Target
    outcome: Future[None] = field(default_factory=Future)
    pins_before: Values = field(default_factory=dict)
    failure: str = ""  # once it is going back


class Keeper:
    """`run` has a thread to itself. Any other may call `roll_out`, `restart_all` and `lack_of_memory`."""

    def __init__(self, first: Member, target: Target, enlist: Enlist, roster: Roster) -> None:
        self.first = first
        self.has_been_whole = first.parts.board.snapshot.history.has_served
        self._members = {0: first}  # replaced as a whole
        self._reservations = {0: first.reservation}  # the latest of each number
        self._leftovers = Leftovers(first)
        self._target = self._good = target
        self._enlist = enlist
        self._roster = roster
        self._events = first.parts.board.events
        self._rollout: _Rollout | None = None
        self._error: TidegateError | None = None
        self._changing = threading.RLock()
        self._woken = threading.Event()
        self._on_ready: Callable[[bool], None] = lambda is_whole: None
        self._relay = Relay(
            first, lambda: list(self._members.values()), lambda: table.model_of(self._target.setup_of(0))
        )
        roster.restart_all = self.restart_all

    def run(self, left_running: Iterable[int], on_ready: Callable[[bool], None]) -> TidegateError | None:
        """Keep the fleet to the end, and return the failure, or None after a stop. If this raises, the engines run on.

        `left_running` are the last controller's replicas. `on_ready` hears when the first replica first serves, and
        with true when all first do.
        """
        self._on_ready = on_ready
        numbers = {*left_running, *(() if self.has_been_whole else step.first_step(self._target.wanted))}
        with self._changing:
            self._add(sorted(numbers), also=[self.first])
        with self._relay.running():
            while not self.first.ending.done():
                self._woken.clear()
                with self._changing:
                    self._step()
                self._woken.wait(STEP_EVERY_S)
            error = self.first.ending.result()
        self._finish_rollout("the deployment has stopped")
        return error or self._error

    def roll_out(self, target: Target) -> "Future[None]":
        """The answer comes once every replica has that config, or once they have gone back to the last one."""
        with self._changing:
            self._rollout = rollout = _Rollout(target, pins_before=self.first.parts.pins.values)
            self._target = target
            if target.wanted.revisions == self._good.wanted.revisions:  # it concerns no engine
                self._finish_rollout("")
                return rollout.outcome
            self._drop(member for member in self._others if member.phase is Phase.FAILED)
            for member in self._members.values():
                member.forget_restart()
                member.refused = None
            self._woken.set()
            return rollout.outcome

    def restart_all(self, is_cold: bool) -> None:
        """Restart the replicas one after another. During a rollout, abort that instead."""
        with self._changing:
            if on_trial := [member for member in self._members.values() if member.is_on_trial]:
                on_trial[0].abort_trial(is_cold)
            elif self._rollout and not self._rollout.failure:
                self._go_back("the operator has aborted it")
            else:
                self._drop(member for member in self._others if member.phase is Phase.FAILED)
                for member in self._members.values():
                    member.owes_restart = True
                    member.is_cold = is_cold
                    member.refused = None
                if not self._others:
                    self.first.restart()
            self._woken.set()

    def lack_of_memory(self) -> str:
        """Say why a host that replicas share has no memory for one more, or return an empty text."""
        now = self.first.parts.board.snapshot
        if not (self.first.promises and now.tuning):
            return "what a replica takes of the host's memory is not known"
        untaken = sum(self._untaken_bytes().values(), collections.Counter[str]())
        return promises.lack_for_another(self.first.promises.values(), untaken, now.tuning.knobs.floor_bytes)

    def survivors(self) -> set[AgentHandle]:
        """Return the agents that the stop could not reach."""
        agents = {agent for reservation in self._reservations.values() for agent in reservation.survivors()}
        return agents | self._leftovers.survivors()

    @property
    def _others(self) -> list[Member]:
        return [member for member in self._members.values() if member is not self.first]

    def _step(self) -> None:
        for member in self._others:
            if member.ending.done():
                self._leftovers.take_from(member)
                self._note_end(member, member.ending.result())
        self._leftovers.dismiss()
        if self.first.parts.commands.stop.is_set():
            self._stop_others()
            return
        for member in self._members.values():
            if error := member.take_failed_trial():
                self._go_back(str(error) if len(self._members) == 1 else f"replica {member.number}: {error}")
        self._share_memory()
        decision = step.step(self._target.wanted, [member.seen for member in self._members.values()])
        self._roster.rollout = decision.reason if len(self._members) > 1 else ""
        if decision.verb:
            self._perform(decision)
            self._woken.set()
        elif self._rollout and (not decision.reason or (decision.is_blocked and self._rollout.failure)):
            self._finish_rollout(self._rollout.failure)

    def _perform(self, decision: Decision) -> None:
        if len(self._members) > 1 or decision.verb is Verb.START:
            self._events.add("replicas", decision.reason)
        if decision.verb is Verb.START:
            self._add(decision.numbers)
            return
        for member in (self._members[number] for number in decision.numbers):
            if decision.verb is Verb.CHANGE:
                self._restore_pins(member)
                trial = member.change(self._target.setup_of(member.number), self._target.lifted_pins)
                trial.add_done_callback(self._note_state)
            elif decision.verb is Verb.RESTART:
                member.restart()
            else:
                member.parts.commands.stop.set()

    def _add(self, numbers: Collection[int], also: Iterable[Member] = ()) -> None:
        """The checkpoint names a replica before that has anything to be found by."""
        self._record({*self._members, *numbers})
        pins = reverted(self.first.parts.pins.values, self._target.lifted_pins, {})
        added = [self._enlist(number, self._target.setup_of(number), pins) for number in numbers]
        for member in added:
            self._leftovers.hand_to(member)
        self._set_members([*self._members.values(), *added])
        self._reservations |= {member.number: member.reservation for member in added}
        for member in (*also, *added):
            member.parts.board.on_state(self._note_state)
            member.ending.add_done_callback(self._note_state)
            gate = Gate(self._relay.now, functools.partial(self._relay.drain, member.number))
            if member is self.first:
                gate = dataclasses.replace(gate, leave=self._end_others, is_needed=self._has_living_others)
            member.start(gate, self._note_ready)

    def _drop(self, members: Iterable[Member]) -> None:
        gone = {member.number for member in members}
        if gone:
            for number in gone:
                self._leftovers.take_from(self._members[number])
                self._members[number].handover.forget()
            self._set_members(member for member in self._members.values() if member.number not in gone)
            self._record(self._members)
            self._roster.on_state()

    def _set_members(self, members: Iterable[Member]) -> None:
        self._members = {member.number: member for member in sorted(members, key=lambda member: member.number)}
        self._roster.others = {member.number: member.parts for member in self._others}

    def _record(self, numbers: Iterable[int]) -> None:
        others = tuple(sorted(number for number in numbers if number))
        if others != self.first.handover.others:
            self.first.handover.others = others
            self.first.handover.save()

    def _note_state(self, _: object) -> None:
        self._roster.on_state()
        self._woken.set()

    def _note_ready(self, _: bool) -> None:
        """Each replica's thread calls this when that serves."""
        with self._changing:
            if self.has_been_whole or not self.first.parts.board.snapshot.history.has_served:
                return
            serving = [member for member in self._members.values() if member.phase is Phase.SERVING]
            self.has_been_whole = len(serving) >= len(self._target.wanted.revisions) and self.first in serving
            self._on_ready(self.has_been_whole)

    def _note_end(self, member: Member, error: TidegateError | None) -> None:
        """A replica that has given up stays on show, unless that ends the deployment or a rollout."""
        is_new = not member.parts.board.snapshot.history.has_served
        if error is None or member.parts.commands.stop.is_set():
            self._drop([member])
        elif not self.has_been_whole:
            self._error = self._error or TidegateError(f"replica {member.number}: {error}")
            self.first.parts.commands.stop.set()
        elif is_new and self._rollout and not self._rollout.failure:
            self._go_back(f"replica {member.number} did not boot with it. The cause:\n{error}")
            self._drop([member])

    def _go_back(self, cause: str) -> None:
        if self._rollout and self._rollout.failure:
            self._rollout.failure += f"\nOn the way back to the last config: {cause}"
        elif self._rollout:
            self._rollout.failure = cause
            if len(self._members) > 1:
                self._events.add("replicas", f"going back to the last config: {cause.splitlines()[0]}")
            wanted = dataclasses.replace(self._good.wanted, extra=None, frees_first=self._target.wanted.frees_first)
            self._target = Target(self._good.setup_of, wanted)

    def _restore_pins(self, member: Member) -> None:
        if self._rollout and self._rollout.failure:
            member.parts.pins.revert(self._rollout.target.lifted_pins, self._rollout.pins_before)

    def _finish_rollout(self, failure: str) -> None:
        rollout, self._rollout = self._rollout, None
        if rollout is None:
            return
        if failure:
            rollout.outcome.set_exception(TidegateError(failure))
            return
        self._target = self._good = Target(self._target.setup_of, dataclasses.replace(self._target.wanted, extra=None))
        for member in reversed(self._members.values()):  # the first replica's config is the next controller's
            setup = self._target.setup_of(member.number)
            if member.setups.current is not setup and member.setups.current.revision == setup.revision:
                member.setups.change_live(setup)
        rollout.outcome.set_result(None)

    def _has_living_others(self) -> bool:
        return any(not member.ending.done() for member in self._others)

    def _end_others(self) -> None:
        """The gateway ends with the first replica, so that waits for the others to finish their requests."""
        with self._changing:
            self.first.parts.commands.stop.set()
            self._stop_others()
        for member in self._others:
            member.ending.result()

    def _stop_others(self) -> None:
        for member in self._others:
            member.parts.commands.stop.set()

    def _share_memory(self) -> None:
        """Tell each replica what the others may still take, so that its next boot leaves that to them."""
        if not self._target.wanted.boots_singly:
            return
        for member in self._members.values():
            if member.phase is Phase.SERVING:
                member.promises |= promises.promises_of(member.parts.board.snapshot)
        untaken = self._untaken_bytes()
        total = sum(untaken.values(), collections.Counter[str]())
        for number, member in self._members.items():
            member.parts.board.post(promised_bytes=total - untaken.get(number, collections.Counter()))

    def _untaken_bytes(self) -> dict[int, collections.Counter[str]]:
        return {
            member.number: promises.untaken_bytes(member.promises, member.parts.board.snapshot)
            for member in self._members.values()
            if not member.ending.done()
        }
