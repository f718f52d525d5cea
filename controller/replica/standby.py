"""Keep the next generation standing by while one serves. Nothing here may hold the watch up, or fail the engine."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from tidegate.adapters.protocol.weights import REFUSAL
from tidegate.controller.boot import canary
from tidegate.controller.cluster.group import Group
from tidegate.controller.errors import EngineFailure, TidegateError
from tidegate.controller.replica import standby_pools, standby_rule
from tidegate.controller.replica.standby_rule import Order, Wishes
from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Room, Snapshot, StandbyState
from tidegate.workers.spec import LaunchSpec, Stage, StandbyView, WorkerView

LOOK_EVERY_S = 0.1


class StandbyKeeper:
    """For one generation. The agents have the standby itself, so a new controller finds it in their views."""

    def __init__(self, board: Board, group: Group, wanted: Callable[[], bool | None], peak_factor: int = 1) -> None:
        self._board, self._group, self._wanted = board, group, wanted
        self._state = standby_rule.State(room_bytes=board.snapshot.room.size_bytes, peak_factor=peak_factor)
        self._call: threading.Thread | None = None
        self._epoch = 0  # it rises with each start and each end
        self._failed: tuple[int, str] = (-1, "")  # the epoch in which an order has failed, and why
        self._refusal = ""
        self._replacement: Wishes | None = None  # once a new config has taken the standby's place

    @property
    def is_full(self) -> bool:
        """Tell whether one was past its imports at the last look, which may be the one that found a failure."""
        if self._replacement and (self._replacement.objection or self._call):  # that may have been the old config's
            return False
        if self._state.stage is None:  # as once its end is ordered
            return False
        stage = self._group.standby_stage
        return stage is not None and stage >= Stage.BOOTING

    @property
    def peak_factor(self) -> int:
        """Return what this generation has learned about the loan. It also holds for the standby's own standby."""
        return self._state.peak_factor

    @property
    def is_replaced(self) -> bool:
        return self._replacement is not None

    @property
    def is_replacing(self) -> bool:
        """Tell whether a new config's processes are still on their way to standing by."""
        return self.is_replaced and self._state.stage is not None and not self._state.is_ready

    def replace(self, preflight: Callable[[], Sequence[LaunchSpec]], why_not_full: str) -> None:
        """Have a new config's processes stand by in the standby's memory, if there is a standby.

        They boot as far as the rule lets them. No further standby follows in this generation.
        """
        last_call = self._call

        def start() -> None:
            if last_call is not None:
                last_call.join()
            with contextlib.suppress(TidegateError):  # the trial's own preflight says what is wrong
                workers_reason = self._group.replace_standby(preflight())
                self._replacement = Wishes(None, objection_to_full=why_not_full or workers_reason)

        if self._state.stage is None or self.is_replaced:
            return
        self._replacement = Wishes(None, "the new config's processes have not started")
        self._state = dataclasses.replace(self._state, stage=Stage.IMPORTING, is_checked=False)
        self._epoch += 1
        self._board.events.add("standby", "the new config starts as the standby, while this generation serves")
        self._call = threading.Thread(target=start, name="standby", daemon=True)
        self._call.start()

    def is_up_to_date(self) -> bool:
        """Tell whether a new launch would read the same files, and find no more memory. This takes seconds."""
        if standby_pools.would_get_larger_cache(self._board.snapshot):
            self._board.events.add("standby", "memory has come free since the boot, so the KV cache is sized anew")
            return False
        try:
            return not self._group.change_in_standbys_files()
        except EngineFailure:
            return False

    def tend(self, views: Mapping[int, WorkerView]) -> None:
        """`views` has every worker's."""
        if self._call is not None:  # these views may be older than its end
            self._call = self._call if self._call.is_alive() else None
            return
        snapshot, before = self._board.snapshot, self._state
        parts = self._parts([view.standby for view in views.values()])
        self._note_refusal(parts)
        wishes = self._with_replacement(_wishes(snapshot, views, self._wanted()), parts)
        pools = standby_pools.pools_of(snapshot, views)
        state, order = standby_rule.decide(before, time.monotonic(), wishes, pools, parts)
        self._state = state
        if order is not None:
            self._give(order, standby_rule.loan_bytes(state, pools))
        self._tell(before, order)
        room = Room(state.room_bytes, is_in_use=bool(parts) or order is Order.START)
        scrub = self._board.events.scrub
        shown = StandbyState(state.is_ready, scrub(state.why_none), scrub(state.why_not_full))
        if (shown, room) != (snapshot.standby, snapshot.room):
            self._board.post(standby=shown, room=room)

    def await_parked(self, check_commands: Callable[[], None]) -> None:
        """Once this generation is over, see a full standby through its boot and its checks, or raise.

        The agents hold it to `boot_timeout_s`. It does not touch the kept cache meanwhile.
        """
        if self._least_stage() is Stage.PARKED:
            return
        self._board.booting("waiting for the standby to finish its boot", "standby")
        self._group.end_engine()  # ranks that wait for a dead one keep their GPUs busy
        while (stage := self._least_stage()) is not Stage.PARKED:
            check_commands()
            if stage is Stage.BOOTED and not self._state.is_checked:
                self._state = dataclasses.replace(self._state, is_checked=True)
                self._give(Order.PARK)
            time.sleep(LOOK_EVERY_S)

    def take_refusal(self) -> str:
        """Return, once, how a standby has failed that could not use the kept weights."""
        refusal, self._refusal = self._refusal, ""
        return refusal

    def _with_replacement(self, wishes: Wishes, parts: Sequence[StandbyView]) -> Wishes:
        if self._replacement is None:
            is_left_over = any(part.has_new_config for part in parts)  # by a controller that has ended in an `apply`
            return Wishes(wishes.wanted, "it was started for another config") if is_left_over else wishes
        objection = wishes.objection or self._replacement.objection or ("" if parts else "the config changes")
        return Wishes(wishes.wanted, objection, self._replacement.objection_to_full or wishes.objection_to_full)

    def _least_stage(self) -> Stage:
        parts = self._parts(self._group.standby_views())
        self._note_refusal(parts)
        if failure := next((part.failure for part in parts if part.failure), ""):
            raise EngineFailure(failure)
        return min(part.stage for part in parts)

    def _note_refusal(self, parts: Sequence[StandbyView]) -> None:
        """A loan that was too small, or an update of the weights, says nothing against keeping them."""
        if any(part.out_of_memory for part in parts) or _why_weights_differ(self._board.snapshot):
            return
        self._refusal = next((part.failure for part in parts if REFUSAL in part.failure), self._refusal)

    def _give(self, order: Order, loan_bytes: int = 0) -> None:
        if order in (Order.START, Order.END):  # an end also makes the checks fail, which says nothing of the next one
            self._epoch += 1
        call = threading.Thread(
            target=self._carry_out, args=(order, self._epoch, loan_bytes), name="standby", daemon=True
        )
        call.start()
        self._call = None if order is Order.PARK else call  # its checks take long, and pressure must still end it

    def _parts(self, parts: Sequence[StandbyView | None]) -> list[StandbyView]:
        epoch, failure = self._failed
        if failure and epoch == self._epoch:
            self._failed = (-1, "")
            return [dataclasses.replace(part or StandbyView(), failure=failure) for part in parts]
        return [part or StandbyView(failure="a worker has no part of it") for part in parts] if any(parts) else []

    def _tell(self, before: standby_rule.State, order: Order | None) -> None:
        state, events = self._state, self._board.events
        if order is Order.END:
            events.add("standby", f"there is no standby now: {state.why_none}")
        elif state.stage is Stage.PARKED and before.stage is not Stage.PARKED:
            events.add("standby", "the next generation has booted, and stands by")
        elif state.is_ready and not before.is_ready:
            message = "the next generation has done its imports, and stands by"
            events.add("standby", f"{message}; it boots no further, since {state.why_not_full}")

    def _carry_out(self, order: Order, epoch: int, loan_bytes: int) -> None:
        group, snapshot = self._group, self._board.snapshot
        try:
            if order is Order.START:
                group.start_standby(shares_weights=not _why_weights_differ(snapshot))
            elif order is Order.BOOT and snapshot.budget:
                group.boot_standby(standby_pools.scratch_tokens(snapshot.budget), loan_bytes)
            elif order is Order.PARK:
                self._check_and_park()
            elif order is Order.END:
                group.end_standby()
        except EngineFailure as error:
            if order is not Order.END and epoch == self._epoch:
                self._failed = (epoch, str(error).partition("\n")[0])

    def _check_and_park(self) -> None:
        """It has read its files long after the generation whose cache it is to adopt."""
        if results := self._group.standby_canary():
            canary.require_alike(*results)
        if change := self._group.change_in_standbys_files():
            raise EngineFailure(change)
        self._group.park_standby()


def _why_weights_differ(snapshot: Snapshot) -> str:
    """Say why the agents do not hold the weights that a launch would load, or nothing."""
    reasons = (sample.weights.why_not for sample, _ in snapshot.samples().values() if sample.weights)
    return next(filter(None, reasons), snapshot.history.weights.doubt)


def _wishes(snapshot: Snapshot, views: Mapping[int, WorkerView], wanted: bool | None) -> Wishes:
    if wanted is False:
        return Wishes(wanted, "`standby` is false")
    if snapshot.shares_memory:
        return Wishes(wanted, "its memory goes to the models that share it")
    if snapshot.identity.settings.get("gateway.enabled") == "false":
        return Wishes(wanted, "without the gateway, only one engine can have the port of `listen`")
    if wanted is None and snapshot.history.device == "cpu":
        return Wishes(wanted, "on a CPU, its start would slow the engine down; `standby: true` accepts that")
    if snapshot.tuning is None or snapshot.tuning.cache is None:
        return Wishes(wanted, objection_to_full="the KV cache cannot be resized")
    has_shared = any(view.footprint and view.footprint.shares_weights for view in views.values())
    if has_shared and (reason := _why_weights_differ(snapshot)):
        return Wishes(wanted, objection_to_full=f"the weights can no longer be shared: {reason}")
    return Wishes(wanted)
