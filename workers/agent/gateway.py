"""The gateway as a child of the agent, which keeps its socket open so that no connection is ever refused."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import threading
import time

from tidegate.workers.agent.children import TICK_S, RestartedChild
from tidegate.workers.gateway import control
from tidegate.workers.gateway.directions import Directions, EngineKeys, Gate, GatewayView
from tidegate.workers.node import network
from tidegate.workers.runtimes.guard import Guarded
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE, Address

REPEAT_S = 0.25
ANSWER_TIMEOUT_S = 2
CLOSE_TIMEOUT_S = 5
FROZEN_TICKS = round(15 / TICK_S)  # counted, not timed: the whole machine may have stood still
QUICK_DEATH_S = 1


class Gateway(RestartedChild):
    """It is wanted while the directions have an address, and is replaced if it dies or gives no answer for 15 s."""

    def __init__(self) -> None:
        super().__init__()
        self.engine_keys: EngineKeys | None = None  # they go along with the next directions
        self.listen: Address | None = None  # the address that is the gateway's now
        self._directions: Directions | None = None
        self._listener: socket.socket | None = None
        self._changing = threading.RLock()
        self._conversation = threading.Condition()
        self._asked = self._answered = 0  # counts of the directions
        self._view = GatewayView()
        self._silent_ticks = 0
        self._started_at = 0.0

    def direct(self, directions: Directions) -> GatewayView:
        """Start, move or end the gateway as the directions say, and return its answer to them."""
        with self._changing:
            if self._directions and self._directions.gate == Gate.CLOSED:  # these were sent before the stop
                return GatewayView()
            directions = directions.completed_by(self._directions)
            if directions.listen != self.listen:
                self._close()
            asked = self._tell(directions)
            if directions.listen is None:
                return GatewayView()
            try:
                self._listener = self._listener or network.listen_on(directions.listen)
            except OSError as error:
                return GatewayView(problem=f"it cannot listen on {directions.listen}: {error.strerror}")
            self.listen = directions.listen
            if self._process is None:
                self.tend()
        with self._conversation:
            has_answered = self._conversation.wait_for(lambda: self._answered >= asked, ANSWER_TIMEOUT_S)
            return self._view if has_answered else GatewayView(listen=directions.listen)

    def drain(self) -> bool:
        """Admit nothing more. Return whether no request runs."""
        if (directions := self._directions) is None or directions.listen is None:
            return True
        view = self.direct(dataclasses.replace(directions, gate=Gate.CLOSING))
        return view.listen is None or (view.pid != 0 and view.running == 0)

    def tend(self) -> None:
        with self._changing:
            super().tend()

    def end(self) -> None:
        with self._changing:
            self._close()

    def is_wanted(self) -> bool:
        return self._listener is not None

    def start(self) -> Guarded:
        assert self._listener is not None and self.listen is not None
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # Ray has added to the path
        env.pop(ADMIN_TOKEN_VARIABLE, None)
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = [self._listener.fileno(), theirs.fileno()]
            arguments = [*map(str, descriptors), self.listen.host, str(self.listen.port)]
            command = [sys.executable, "-P", "-m", "tidegate.workers.gateway.server", *arguments]
            quiet = subprocess.DEVNULL
            process = Guarded(command, env=env, cwd="/", stdout=quiet, stderr=quiet, pass_fds=descriptors)
        self._silent_ticks = 0
        self._started_at = time.monotonic()
        threading.Thread(target=self._converse, args=(ours,), name="gateway", daemon=True).start()
        return process

    def fault(self) -> str | None:
        self._silent_ticks += 1
        return "is frozen" if self._silent_ticks > FROZEN_TICKS else None

    def after_end(self, ending: str) -> float:
        return QUICK_DEATH_S if time.monotonic() < self._started_at + QUICK_DEATH_S else 0

    def _tell(self, directions: Directions) -> int:
        with self._conversation:
            self._directions = directions
            self._asked += 1
            self._conversation.notify_all()
            return self._asked

    def _converse(self, link: socket.socket) -> None:
        """Repeat the directions until the process has ended. A new one needs them, with or without a controller."""
        with link, link.makefile("rb") as answers, contextlib.suppress(OSError, ValueError):
            while True:
                with self._conversation:
                    directions = self._directions
                    asked = self._asked
                assert directions is not None
                engine_keys = directions.engine_keys or self.engine_keys
                link.sendall(control.encode(dataclasses.replace(directions, engine_keys=engine_keys)))
                view = control.decode(GatewayView, answers.readline())
                with self._conversation:
                    self._view = view
                    self._answered = asked
                    self._silent_ticks = 0
                    self._conversation.notify_all()
                    if self._asked == asked:
                        self._conversation.wait(REPEAT_S)

    def _close(self) -> None:
        """Let the gateway tell its clients why it ends, and free its address."""
        self._tell(Directions(Gate.CLOSED, failure=self._directions.failure if self._directions else ""))
        if self._listener is not None:
            self._listener.close()
        self._listener = self.listen = None
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.popen.wait(CLOSE_TIMEOUT_S)
        self.kill()
        self._start_at = 0
