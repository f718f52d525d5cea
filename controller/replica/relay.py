"""Keep the gateway told of the engine's state, and the board of the gateway's."""

import contextlib
import threading
from collections.abc import Iterator

from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setup, Setups
from tidegate.controller.state.incidents import LOST, STALLED, Incident
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.gateway.directions import Death, Directions, Gate, GatewayView, Upstream

RELAY_S = 0.25


def directions(now: Snapshot, setup: Setup, stopping: bool) -> Directions | None:
    """Return the gateway's directions, or None until a preflight has passed or a running engine has been found."""
    history = now.history
    identity = now.identity
    site = now.site
    if not history.generation or (history.serving and site is None and not stopping):
        return None
    model = f"{identity.engine} {identity.model}"
    health_path = setup.boot.engine.ready_paths[0]
    if stopping or now.state == "failed":
        gate = Gate.CLOSING
    elif history.serving:
        gate = Gate.OPEN
    else:
        gate = Gate.HOLDING
    return Directions(
        gate,
        setup.gateway,
        setup.bounds,
        Upstream(history.generation, site.engine, health_path, model) if site and site.engine else None,
        tuple(death_of(incident, setup.timeouts.stall_s) for incident in history.incidents),
        setup.config_id,
        setup.gateway_files.key_digests,
        setup.gateway_files.certificate,
        setup.gateway_files.unread,
        now.detail if now.state == "failed" else "",
        key_names=setup.gateway_files.key_names,
        request_log=setup.gateway_files.request_log,
    )


def death_of(incident: Incident, stall_timeout_s: float) -> Death:
    """Describe an incident to the gateway. No request is to blame for a worker, a node or a link that is lost."""
    unnoticed_s = stall_timeout_s if incident.cause == STALLED else 0
    return Death(incident.generation, incident.message, counts=incident.cause != LOST, unnoticed_s=unnoticed_s)


class Relay:
    def __init__(self, parts: Parts, reservation: Reservation, setups: Setups) -> None:
        self._board = parts.board
        self._commands = parts.commands
        self._reservation = reservation
        self._setups = setups
        self._relaying = threading.Lock()
        self._last = GatewayView()  # of one that answered
        self._told: Directions | None = None
        self._problem = ""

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
            setup = self._setups.current
            setup.gateway_files.refresh(self._board.events)
            wanted = directions(self._board.snapshot, setup, self._commands.stop.is_set())
            if wanted is None or (wanted.listen is None and wanted == self._told):
                return
            if (view := self._reservation.direct_gateway(wanted)) is not None:
                self._told = wanted
                self._tell_of(view)
            self._board.post(gateway=view if wanted.listen else None)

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
