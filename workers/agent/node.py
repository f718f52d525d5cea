"""What an agent keeps for the controller: the node's workers, and the checkpoint for the next controller."""

import contextlib
import os
import pickle
import secrets
import socket
import socketserver
import threading
import time
import traceback
from collections.abc import Callable, Collection
from typing import Any

from tidegate.workers.agent import beacon, calls
from tidegate.workers.agent.worker import Worker
from tidegate.workers.spec import DRAIN_KEY, DRAIN_S, Address, AgentHandle, LaunchError


class Node:
    """A child of the agent. It restarts a worker's gateway, but never its engine: all nodes must do that together."""

    def __init__(self, is_hurried: Callable[[], bool] = lambda: False) -> None:
        self._is_hurried = is_hurried
        self._id = secrets.token_hex(8)
        self._workers: dict[int, Worker] = {}
        self._memos: dict[str, tuple[float, Any]] = {}
        self._beacons: dict[str, Address] = {}
        self._assigning = threading.RLock()
        self._remembering = threading.Lock()
        self._server: _Server | None = None
        self.called_at = time.monotonic()
        self.is_dismissed = False

    def listen(self, key: str) -> None:
        """Take calls from now on. Raises an `OSError` if the node has an agent for that key."""
        if self._server is None:
            self._server = _Server(key, self)
            threading.Thread(target=self._server.serve_forever, name="calls", daemon=True).start()

    def tend(self) -> None:
        for worker in list(self._workers.values()):
            worker.gateway.tend()

    def end(self) -> None:
        self.finish_requests()
        self.dismiss()

    def is_in_use(self) -> bool:
        return any(worker.is_in_use() for worker in list(self._workers.values()))

    def answer(self, index: int | None, method: str, arguments: tuple[object, ...]) -> object:
        self.called_at = time.monotonic()
        target = self if index is None else self._workers.get(index)
        if target is None:
            raise LaunchError(f"its agent does not have worker {index}")
        return getattr(target, method)(*arguments)

    # The controller calls the rest. One of another release calls `recall`, `finish_requests` and `dismiss` too.

    def identify(self, host: str) -> AgentHandle:
        """Return the agent's handle, with a beacon on `host`, which is this node's address in the cluster."""
        with self._assigning:
            if host not in self._beacons:
                self._beacons[host] = beacon.start(Address(host, 0), lambda: self._id)
            return AgentHandle(self._id, os.getpid(), self._beacons[host])

    def assign(self, indices: Collection[int]) -> None:
        """Have those workers, and end any other with all that it runs. The controller then sends a new checkpoint."""
        with self._assigning:
            for index in self._workers.keys() - indices:
                self._workers[index].close()
            self._workers = {index: self._workers.get(index) or Worker() for index in indices}
            self._memos = {}

    def remember(self, key: str, version: float, memo: Any) -> None:
        """Keep something for the next controller. An older version that comes late is dropped."""
        with self._remembering:
            if key not in self._memos or version >= self._memos[key][0]:
                self._memos[key] = (version, memo)

    def recall(self, key: str) -> tuple[float, Any] | None:
        return self._memos.get(key)

    def finish_requests(self) -> None:
        """Drain the engine for as long as the last controller would have, if its endpoint is here."""
        _, drain_s = self.recall(DRAIN_KEY) or (0, DRAIN_S)
        deadline = time.monotonic() + drain_s
        first = self._workers.get(0)
        while first and time.monotonic() < deadline and not self._is_hurried():
            if first.drain():
                return

    def dismiss(self, agent_id: str | None = None) -> bool:
        """End all that runs here, unless `agent_id` is another agent's. Return whether it has."""
        if agent_id not in (None, self._id):
            return False
        self.assign(())
        self.is_dismissed = True
        return True


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, key: str, node: Node) -> None:
        super().__init__(calls.socket_name(key), socketserver.BaseRequestHandler)
        self._node = node

    def verify_request(self, request: Any, client_address: Any) -> bool:
        try:
            return calls.is_ours(request)
        except ConnectionError:
            return False

    def finish_request(self, request: Any, client_address: Any) -> None:
        outcome: tuple[object, Exception | None]
        try:
            with request.makefile("rb") as question:
                outcome = self._node.answer(*pickle.load(question)), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            outcome = None, error
        with contextlib.suppress(OSError):  # the actor has ended meanwhile
            request.sendall(pickle.dumps(outcome))
