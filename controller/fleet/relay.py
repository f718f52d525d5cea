"""Keep the gateway told of the replicas' states, and the first replica's board of the gateway's."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from tidegate.controller.fleet import table
from tidegate.controller.fleet.deputy import Deputy
from tidegate.controller.fleet.member import Member
from tidegate.controller.replica.setups import Setup
from tidegate.workers.gateway.directions import Directions, GatewayView

RELAY_S = 0.25
DRAIN_LOOK_S = 0.1
SILENT_S = 10  # a drain waits so long for a worker that does not tell what the gateway runs


class Relay:
    def __init__(
        self, first: Member, members: Callable[[], Sequence[Member]], wanted: Callable[[], Mapping[int, Setup]]
    ) -> None:
        self._first = first
        self._board = first.parts.board
        self._members = members
        self._wanted = wanted
        self._deputy = Deputy(first)
        self._relaying = threading.Lock()
        self._last = GatewayView()  # of one that answered
        self._told: Directions | None = None
        self._problem = ""

    @property
    def has_told_keys(self) -> bool:
        """Tell whether the gateway knows which keys the models' engines ask for. Until then it refuses all requests."""
        return self._told is not None and self._told.engine_keys is not None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def repeat() -> None:
            last_error = ""
            while not ended.wait(RELAY_S):
                try:
                    self.now()
                    last_error = ""
                except Exception as error:  # the gateway would otherwise never hear of the engine again
                    if repr(error) != last_error:
                        self._board.events.add(
                            "warning", f"the gateway could not be told the engine's state: {error!r}"
                        )
                    last_error = repr(error)

        ended = threading.Event()
        threading.Thread(target=repeat, name="relay", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def now(self) -> None:
        """Tell the gateway the state. Return once the first worker has passed it on, or is found to be silent."""
        with self._relaying:
            first = self._first
            first.setups.current.gateway_files.refresh(self._board.events)
            entries = [member.entry for member in self._members()]
            wanted = table.directions(entries, self._wanted(), first.parts.commands.stop.is_set(), time.monotonic())
            if wanted is None or (wanted.listen is None and wanted == self._told):
                return
            if (view := first.reservation.direct_gateway(wanted)) is not None:
                self._told = wanted
                self._deputy.relieve(self._members(), wanted)
            else:
                view = self._deputy.stand_in(self._members(), wanted)
            if view is not None:
                self._tell_of(view)
            self._board.post(gateway=view if wanted.listen else None)

    def drain(self, replica: int, is_over: Callable[[], bool]) -> None:
        """Wait until the gateway has no request on the replica."""
        answered_at = time.monotonic()
        while self._first.setups.current.gateway and not is_over() and time.monotonic() < answered_at + SILENT_S:
            self.now()
            if (view := self._board.snapshot.gateway) is not None:
                answered_at = time.monotonic()
                if view.listen is None or (view.pid and not view.of_replica(replica).running):
                    return
            time.sleep(DRAIN_LOOK_S)

    def _tell_of(self, view: GatewayView) -> None:
        events = self._board.events
        last = self._last
        if view.problem not in ("", self._problem):
            events.add("warning", f"the gateway has a problem: {view.problem}")
        if view.pid and last.pid not in (0, view.pid) and view.listen == last.listen:
            events.add("warning", "the gateway has been started again, and the connections that it had are lost")
        self._problem = view.problem
        if view.pid:
            self._last = view
