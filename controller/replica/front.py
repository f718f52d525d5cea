"""Under `models`, the deployment's own workers. They have the gateway and reserve the GPUs, and run no engine."""

import contextlib
import dataclasses
from collections.abc import Callable

from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import Interrupted, TidegateError
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.runner import Gate
from tidegate.controller.replica.setups import Setup, Setups
from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Site

LOOK_EVERY_S = 2


class Front:
    """It takes a runner's place, so that no model's failure, change or removal touches the endpoint."""

    def __init__(self, parts: Parts, reservation: Reservation, handover: Handover, setups: Setups, gate: Gate) -> None:
        self._setups = setups
        self._parts = parts
        self._board = parts.board
        self._reservation = reservation
        self._handover = handover
        self._gate = gate
        self._trouble = ""

    def run(self, on_ready: Callable[[bool], None]) -> TidegateError | None:
        """Keep the workers until a stop. The fleet says when the deployment is ready."""
        self._board.post(history=dataclasses.replace(self._board.snapshot.history, generation=1))
        self._parts.save_post_mortem("")
        with contextlib.suppress(Interrupted):
            while True:
                self._keep_workers()
                self._handover.save()
                if self._board.snapshot.history.has_served:  # an apply may move it
                    announce(self._setups.current, self._board, self._reservation)
                if self._parts.commands.stop.wait(LOOK_EVERY_S):
                    break
        self._board.enter("stopping", "finishing the running requests; Ctrl-C again drops them")
        self._gate.now()
        self._gate.leave()
        self._parts.save_post_mortem("")
        self._reservation.remove()
        return None

    def _keep_workers(self) -> None:
        reservation = self._reservation
        try:
            if reservation.has_lost_workers():
                bundles = reservation.placed.bundles
                reservation.ensure_workers(self._parts.commands, self._warn, True, lambda _: bundles)
                self._handover.save(even_if_unchanged=True)
            reservation.dismiss_strays()
            self._trouble = ""
        except TidegateError as error:
            self._warn(str(error))

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._board.events.add("warning", f"the gateway's workers: {trouble}")
        self._trouble = trouble


def announce(setup: Setup, board: Board, reservation: Reservation) -> None:
    assert setup.gateway is not None
    address = reservation.placed.agents[0].beacon.host
    endpoint = f"{'https' if setup.gateway_files.has_tls else 'http'}://{setup.gateway.reachable(address)}"
    if board.snapshot.site != Site((address,), endpoint):
        board.post(site=Site((address,), endpoint))
        board.enter("ready", f"serving at {endpoint}")
