"""The first worker's side of the gateway: start it, repeat the controller's directions to it, and end it."""

import contextlib
import dataclasses
import errno
import os
import socket
import subprocess
import sys
import threading
import time

from tidegate.workers.gateway import control, keeper
from tidegate.workers.gateway.directions import Directions, EngineKeys, Gate, GatewayView
from tidegate.workers.node import network
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE, Address

REPEAT_S = 0.25
ANSWER_TIMEOUT_S = 2
CLOSE_TIMEOUT_S = 25  # a frozen one is replaced first


class GatewayLink:
    def __init__(self) -> None:
        self._directions: Directions | None = None
        self.engine_keys: EngineKeys | None = None  # they go along with the next directions
        self._view = GatewayView()
        self._sent_at = 0.0
        self._sending = threading.RLock()
        self._repeater = threading.Thread(target=self._repeat, name="gateway", daemon=True)

    @property
    def listen(self) -> Address | None:
        """The address that is the gateway's now."""
        return self._view.listen

    def direct(self, directions: Directions) -> GatewayView:
        with self._sending:
            if self._directions is None:
                self._repeater.start()
            elif self._directions.gate == Gate.CLOSED:  # these were sent before the stop
                return GatewayView()
            self._directions = directions.completed_by(self._directions)
            return self._send()

    def drain(self, for_good: bool) -> bool:
        """Admit nothing more. Returns whether no request runs."""
        with self._sending:
            if (directions := self._directions) is None or directions.listen is None:
                return True
            view = self.direct(dataclasses.replace(directions, gate=Gate.CLOSING if for_good else Gate.HOLDING))
            return view.listen is None or (view.pid != 0 and view.running == 0)

    def close(self, name: str) -> None:
        with self._sending:
            self._directions = Directions(name, Gate.CLOSED)
            self._send()

    def _repeat(self) -> None:
        """A gateway that is new knows nothing, and there may be no controller to tell it."""
        while True:
            time.sleep(REPEAT_S)
            with self._sending, contextlib.suppress(OSError):  # as when the worker is out of descriptors
                if self._directions and self._directions.listen and time.monotonic() > self._sent_at + REPEAT_S:
                    self._send()

    def _send(self) -> GatewayView:
        assert self._directions is not None
        directions = dataclasses.replace(self._directions, engine_keys=self.engine_keys)
        view = _exchange(directions)
        if view and (directions.listen is None or view.listen != directions.listen):
            close_gateway(directions.name)
            view = None
        if view is None and directions.listen:
            try:
                _start(directions.name, directions.listen)
                view = _exchange(directions)
            except OSError as error:
                view = GatewayView(problem=f"it cannot listen on {directions.listen}: {error.strerror}")
        self._view, self._sent_at = view or GatewayView(), time.monotonic()
        return self._view


def close_gateway(name: str) -> None:
    """From any process of the gateway's Ray node. Returns once its address is free."""
    deadline = time.monotonic() + CLOSE_TIMEOUT_S
    while _exchange(Directions(name, Gate.CLOSED)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _exchange(directions: Directions) -> GatewayView | None:
    """None if there is no gateway and no keeper."""
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError, ValueError):
        link.settimeout(ANSWER_TIMEOUT_S)
        fault = link.connect_ex(control.address_for(directions.name))
        if fault == errno.ECONNREFUSED or not (fault or control.is_ours(link)):
            return None
        link.sendall(control.encode(directions))
        with link.makefile("rb") as lines:
            return control.decode(GatewayView, lines.readline())
    return GatewayView(listen=directions.listen)


def _start(name: str, listen: Address) -> None:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # Ray adds to a worker's path
    env.pop(ADMIN_TOKEN_VARIABLE, None)
    with (
        network.listen_on(listen) as listener,
        socket.create_server(control.address_for(name), family=socket.AF_UNIX) as directed,
    ):
        inherited = keeper.Inherited(listener.fileno(), directed.fileno(), os.getppid(), listen.port, listen.host)
        subprocess.run(
            keeper.command("keeper", *inherited),
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=inherited[:2],
            start_new_session=True,
        )
