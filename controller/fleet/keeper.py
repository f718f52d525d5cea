"""Carry out the fleet's steps, from the first boot to the stop."""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from tidegate.controller.cluster.seating import Seating
from tidegate.controller.config.entries import base_of
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.controller.fleet import promises, step
from tidegate.controller.fleet.leftovers import Leftovers
from tidegate.controller.fleet.member import Member
from tidegate.controller.fleet.relay import Relay
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.fleet.step import Decision, Phase, Verb
from tidegate.controller.fleet.target import Target
from tidegate.controller.fleet.tenancy import Tenancy
from tidegate.controller.replica.front import announce
from tidegate.controller.replica.runner import Gate
from tidegate.controller.replica.setups import Setup
from tidegate.controller.tuning.pins import Values
from tidegate.workers.spec import AgentHandle

STEP_EVERY_S = 0.25
RETRY_FAILED_S = 60  # after this, a request makes a failed model try again

Enlist = Callable[[int, Setup, Values], Member]  # makes that replica with those pins, or takes over the one that runs


@dataclass
class _Rollout:
    target: Target
    bases: Collection[int]  # of the models that it changes
    pins_before: Mapping[int, Values]  # by base
    outcome: Future[None] = field(default_factory=Future)
    failure: str = ""  # once it is going back


class Keeper:
    """`run` has a thread to itself. Any other may call `roll_out`, `restart_all` and `lack_of_memory`."""

    def __init__(
        self, first: Member, target: Target, enlist: Enlist, roster: Roster, seating: Seating | None = None
    ) -> None:
        """Under `models` there is a `seating`, and the first member has only the gateway."""
        self.first = first
        self._tenancy = Tenancy(seating) if seating else None
        self._failed_numbers: set[int] = set()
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
        self._relay = Relay(first, lambda: list(self._members.values()), self._wanted_setups)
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
            bases = target.differences(self._good)
            self._rollout = rollout = _Rollout(target, bases, {base: self._pins_of(base) for base in bases})
            self._target = target
            if not bases:  # it concerns no engine
                self._finish_rollout("")
                return rollout.outcome
            self._drop(member for member in self._others if member.phase is Phase.FAILED and member.base in bases)
            for member in (member for member in self._members.values() if member.base in bases):
                member.put_off_restart()
                member.refused = None
            self._woken.set()
            return rollout.outcome

    def restart_all(self, is_cold: bool, base: int | None = None) -> None:
        """Restart each model's replicas in turn, or only one model's. During a rollout, abort that instead."""
        with self._changing:
            if on_trial := [member for member in self._members.values() if member.is_on_trial]:
                on_trial[0].abort_trial(is_cold)
            elif self._rollout and not self._rollout.failure:
                self._go_back("the operator has aborted it")
            else:
                chosen = [member for member in self._members.values() if base in (None, member.base)]
                self._drop(member for member in chosen if member is not self.first and member.phase is Phase.FAILED)
                for member in chosen:
                    member.refused = None
                    if not member.is_front:
                        member.owe_restart(is_cold)
                if not (self._others or self.first.is_front):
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
                self._go_back(str(error) if len(self._members) == 1 else f"{member.label}: {error}")
        if self._tenancy:
            self._tenancy.tend(self._others, self.first.parts.board.snapshot.gateway, time.monotonic())
            self._retry_failed(self._tenancy)
        self._share_memory()
        decisions = self._decide()
        reasons = (self._described(base, decision) for base, decision in decisions.items() if decision.reason)
        self._roster.rollout = "; ".join(reasons) if len(self._members) > 1 else ""
        for base, decision in decisions.items():
            if decision.verb:
                self._perform(base, decision)
                self._woken.set()
        if rollout := self._rollout:
            open_ones = [decision for base, decision in decisions.items() if base in rollout.bases and decision.reason]
            if all(decision.is_blocked and rollout.failure for decision in open_ones):
                self._finish_rollout(rollout.failure)
        if self.first.is_front and not self.has_been_whole and not any(d.reason for d in decisions.values()):
            self._open_front()

    def _decide(self) -> dict[int, Decision]:
        """A model's restarts wait for the end of its rollout, which takes their place wherever it launches."""
        replicas: dict[int, list[step.Replica]] = {base: [] for base in self._target.by_base}
        rolling = self._rollout.bases if self._rollout else ()
        for member in self._members.values():
            seen = dataclasses.replace(member.seen, owes_restart=False) if member.base in rolling else member.seen
            replicas.setdefault(member.base, []).append(seen)
        return {base: step.step(self._target.wanted_of(base), seen) for base, seen in replicas.items()}

    def _described(self, base: int, decision: Decision) -> str:
        if not base:
            return decision.reason
        members = (member.setups.current for member in self._others if member.base == base)
        setup = next(members, None) or self._target.setup_of(base)
        return f"model {setup.identity.model_name}: {decision.reason}"

    def _perform(self, base: int, decision: Decision) -> None:
        if len(self._members) > 1 or decision.verb is Verb.START:
            self._events.add("replicas", self._described(base, decision))
        numbers = [base + index for index in decision.numbers]
        if decision.verb is Verb.START:
            self._add(numbers)
            return
        for member in (self._members[number] for number in numbers):
            if decision.verb is Verb.CHANGE:
                self._restore_pins(member)
                trial = member.change(self._target.setup_of(member.number), self._target.lifted_pins_of(base))
                trial.add_done_callback(self._note_state)
            elif decision.verb is Verb.RESTART:
                member.restart()
            else:
                member.parts.commands.stop.set()

    def _add(self, numbers: Collection[int], also: Iterable[Member] = ()) -> None:
        """The checkpoint names a replica before that has anything to be found by."""
        self._record({*self._members, *numbers})
        added = []
        for number in numbers:
            base, setup = base_of(number), self._target.setup_of(number)
            added.append(member := self._enlist(number, setup, self._pins_of(base)))
            member.parts.pins.revert(self._target.lifted_pins_of(base), {})
            member.follows_failure = number in self._failed_numbers
            self._leftovers.hand_to(member)
            self._set_members([*self._members.values(), member])
            if self._tenancy:  # here they are seated in the config's order; a refusal is for its own boot to tell
                with contextlib.suppress(Refusal):
                    setup.launcher.seat(member.parts.board.snapshot.history.device)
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
                if self._tenancy:
                    self._tenancy.seating.leave(number)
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
            if self.has_been_whole or self.first.is_front or not self.first.parts.board.snapshot.history.has_served:
                return
            serving = [member for member in self._members.values() if member.phase is Phase.SERVING]
            self.has_been_whole = len(serving) >= len(self._target.wanted.revisions) and self.first in serving
            self._on_ready(self.has_been_whole)

    def _open_front(self) -> None:
        """Every model now serves, rests or has failed. The deployment ends only if none is left, or it has no port."""
        board = self.first.parts.board
        if (gateway := board.snapshot.gateway) is None or not (gateway.pid or gateway.problem):
            return
        errors = [f"{member.label}: {member.ending.result()}" for member in self._others if member.ending.done()]
        if not gateway.pid or len(errors) == len(self._others):
            self._error = TidegateError("\n".join(errors) if gateway.pid else f"listen: the gateway: {gateway.problem}")
            self.first.parts.commands.stop.set()
            return
        if not self._relay.has_told_keys:
            return
        self.has_been_whole = True
        board.post(history=dataclasses.replace(board.snapshot.history, has_served=True))
        self.first.handover.save()
        announce(self.first.setups.current, board, self.first.reservation)
        self._on_ready(True)

    def _retry_failed(self, tenancy: Tenancy) -> None:
        """A model has failed only if all its replicas have. Until then, its requests are served and retry nothing."""
        now = time.monotonic()
        for base in {member.base for member in self._others if member.ended_at is not None}:
            replicas = [member for member in self._others if member.base == base]
            ends = [member.ended_at for member in replicas if member.ended_at is not None]
            asked_at = now - tenancy.idle_s(replicas[0], now)
            if len(ends) == len(replicas) and asked_at > max(ends) + RETRY_FAILED_S:
                self._drop(replicas)

    def _wanted_setups(self) -> dict[int, Setup]:
        target = self._target
        return {base: target.setup_of(base) for base in target.by_base}

    def _pins_of(self, base: int) -> Values:
        return next((member.parts.pins.values for member in self._members.values() if member.base == base), {})

    def _note_end(self, member: Member, error: TidegateError | None) -> None:
        """A replica that has given up stays on show, unless that ends the deployment or a rollout."""
        is_new = not member.parts.board.snapshot.history.has_served
        if error is None or member.parts.commands.stop.is_set():
            self._drop([member])
        elif member.ended_at is not None:
            return
        elif not (self.has_been_whole or member.base):
            self._error = self._error or TidegateError(f"replica {member.number}: {error}")
            self.first.parts.commands.stop.set()
        elif is_new and self._rollout and not self._rollout.failure and member.base in self._rollout.bases:
            self._go_back(f"{member.label} did not boot with it. The cause:\n{error}")
            self._drop([member])
        elif member.base:
            member.ended_at = time.monotonic()
            self._failed_numbers.add(member.number)
            member.parts.board.events.add("error", str(error))

    def _go_back(self, cause: str) -> None:
        if self._rollout and self._rollout.failure:
            self._rollout.failure += f"\nOn the way back to the last config: {cause}"
        elif self._rollout:
            self._rollout.failure = cause
            if len(self._members) > 1:
                self._events.add("replicas", f"going back to the last config: {cause.splitlines()[0]}")
            wanted = dataclasses.replace(self._good.wanted, extra=None, frees_first=self._target.wanted.frees_first)
            self._target = Target(self._good.setup_of, wanted, models=self._good.models)

    def _restore_pins(self, member: Member) -> None:
        if self._rollout and self._rollout.failure:
            lifted_pins = self._rollout.target.lifted_pins_of(member.base)
            member.parts.pins.revert(lifted_pins, self._rollout.pins_before.get(member.base, {}))

    def _finish_rollout(self, failure: str) -> None:
        rollout, self._rollout = self._rollout, None
        if rollout is None:
            return
        if failure:
            rollout.outcome.set_exception(TidegateError(failure))
            return
        self._target = self._good = self._target.at_rest()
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
        if not (self._target.wanted.boots_singly or self._tenancy):
            return
        for member in self._members.values():
            if member.phase is Phase.SERVING:
                member.promises |= promises.promises_of(member.parts.board.snapshot)
            elif member.turn and not member.turn.holds_memory:
                member.promises = {}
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
