"""Keep the next generation standing by while one serves. Nothing here may hold the watch up, or fail the engine."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping

from tidegate.controller.cluster.group import Group
from tidegate.controller.errors import EngineFailure
from tidegate.controller.replica import standby_rule
from tidegate.controller.replica.standby_rule import Host, Order
from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Snapshot, StandbyState
from tidegate.workers.spec import StandbyView, WorkerView

_STEP_ITEMS = ("transient", "allocator_slack", "cushion")


class StandbyKeeper:
    """For one generation. The agents have the standby itself, so a new controller finds it in their views."""

    def __init__(self, board: Board, group: Group, wanted: Callable[[], bool | None]) -> None:
        self._board, self._group, self._wanted = board, group, wanted
        self._state = standby_rule.State()
        self._call: threading.Thread | None = None

    def tend(self, views: Mapping[int, WorkerView]) -> None:
        """`views` has every worker's."""
        if self._call is not None:  # these views may be older than its end
            self._call = self._call if self._call.is_alive() else None
            return
        snapshot, wanted, before = self._board.snapshot, self._wanted(), self._state
        parts = [view.standby for view in views.values()]
        whole = [part or StandbyView(failure="a worker has no part of it") for part in parts] if any(parts) else []
        hosts, objection = hosts_of(snapshot, views), _objection(snapshot, wanted)
        self._state, order = standby_rule.decide(before, time.monotonic(), wanted, objection, hosts, whole)
        if order is not None:
            self._call = threading.Thread(target=self._carry_out, args=(order,), name="standby", daemon=True)
            self._call.start()
        if order is Order.END:
            self._board.events.add("standby", f"there is no standby now: {self._state.why_none}")
        elif self._state.is_ready and not before.is_ready:
            self._board.events.add("standby", "the next generation has done its imports, and stands by")
        shown = StandbyState(self._state.is_ready, self._board.events.scrub(self._state.why_none))
        if shown != snapshot.standby:
            self._board.post(standby=shown)

    def _carry_out(self, order: Order) -> None:
        try:
            if order is Order.START:
                self._group.start_standby()
            else:
                self._group.end_standby()
        except EngineFailure as error:
            cause = str(error).partition("\n")[0]
            self._state = dataclasses.replace(self._state, failure=f"it did not {order.value}: {cause}")


def _objection(snapshot: Snapshot, wanted: bool | None) -> str:
    if wanted is False:
        return "`standby` is false"
    if snapshot.shares_memory:
        return "its memory goes to the models that share it"
    if snapshot.identity.settings.get("gateway.enabled") == "false":
        return "without the gateway, only one engine can have the port of `listen`"
    if wanted is None and snapshot.history.device == "cpu":
        return "on a CPU, its start would slow the engine down; `standby: true` accepts that"
    return ""


def hosts_of(snapshot: Snapshot, views: Mapping[int, WorkerView]) -> list[Host]:
    """Add up the workers that share an address, and their ranks that draw on the host's memory."""
    assert snapshot.site is not None
    by_address = collections.defaultdict(list)
    for index, view in views.items():
        by_address[snapshot.site.addresses[index]].append(view)
    budgets = {rank.rank: rank for rank in snapshot.budget.ranks} if snapshot.budget else {}
    hosts = []
    for address, here in by_address.items():
        samples = {rank: sample for view in here for rank, (sample, _) in view.samples.items()}
        sharing = [rank for rank, sample in samples.items() if sample.reading.source != "cuda"]
        ranks = [budgets[rank] for rank in sharing if rank in budgets]
        owed_bytes = sum(rank.sum_of(*_STEP_ITEMS) for rank in ranks)
        owed_bytes += sum(max(0, cache.returned_bytes) for rank in sharing if (cache := samples[rank].cache))
        owed_bytes += max((snapshot.promised_bytes.get(samples[rank].reading.host, 0) for rank in sharing), default=0)
        floor_bytes = max((sample.knobs.floor_bytes for sample in samples.values()), default=0)
        spare_bytes = min(view.host_available_bytes for view in here) - floor_bytes - owed_bytes
        costs = [view.imports_bytes for view in here if view.imports_bytes is not None]
        cache_bytes = sum(rank.kv_bytes for rank in ranks) if sharing else None
        hosts.append(Host(address, sum(costs) if len(costs) == len(here) else None, spare_bytes, cache_bytes))
    return hosts
