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
from tidegate.workers.spec import DRAIN_KEY, DRAIN_S, Address, AgentHandle, LaunchError, replica_of_memo

DRAIN_LOOK_S = 0.1


class Node:
    """A child of the agent. It restarts a worker's gateway, but never its engine: all nodes must do that together."""

    def __init__(self, is_hurried: Callable[[], bool] = lambda: False) -> None:
        self._is_hurried = is_hurried
        self._id = secrets.token_hex(8)
        self._workers: dict[tuple[int, int], Worker] = {}  # by replica and index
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

    def answer(self, worker: tuple[int, int] | None, method: str, arguments: tuple[object, ...]) -> object:
        self.called_at = time.monotonic()
        target = self if worker is None else self._workers.get(worker)
        if target is None:
            raise LaunchError(f"its agent does not have worker {worker and worker[1]}")
        return getattr(target, method)(*arguments)

    # The controller calls the rest. One of another release calls `recall`, `finish_requests` and `dismiss` too.

    def identify(self, host: str) -> AgentHandle:
        """Return the agent's handle, with a beacon on `host`, which is this node's address in the cluster."""
        with self._assigning:
            if host not in self._beacons:
                self._beacons[host] = beacon.start(Address(host, 0), lambda: self._id)
            return AgentHandle(self._id, os.getpid(), self._beacons[host])

    def assign(self, indices: Collection[int], replica: int = 0) -> None:
        """Have those workers of the replica, and end its others. The controller then sends a new checkpoint."""
        with self._assigning:
            wanted = {(replica, index) for index in indices}
            unwanted = [place for place in self._workers if place[0] == replica and place not in wanted]
            leaving = [self._workers.pop(place) for place in unwanted]
            self._workers |= {place: Worker() for place in wanted - self._workers.keys()}
            with self._remembering:
                self._memos = {key: memo for key, memo in self._memos.items() if replica_of_memo(key) != replica}
            for worker in leaving:
                worker.close()

    def remember(self, key: str, version: float, memo: Any) -> None:
        """Keep something for the next controller. An older version that comes late is dropped."""
        with self._remembering:
            if key not in self._memos or version >= self._memos[key][0]:
                self._memos[key] = (version, memo)

    def recall(self, key: str) -> tuple[float, Any] | None:
        return self._memos.get(key)

    def finish_requests(self) -> None:
        """Drain the gateway and the engines whose endpoints are here, for as long as the last controller would have."""
        memos = [memo for key, memo in self._memos.copy().items() if key.endswith(DRAIN_KEY)]
        deadline = time.monotonic() + max((drain_s for _, drain_s in memos), default=DRAIN_S)
        leaders = [worker for (_, index), worker in self._workers.copy().items() if index == 0]
        while time.monotonic() < deadline and not self._is_hurried():
            if not all(worker.gateway.drain() for worker in leaders):
                time.sleep(DRAIN_LOOK_S)
                continue
            draining = [worker for worker in leaders if not worker.drain()]
            if not draining:
                return

    def release(self, replica: int, agent_id: str | None = None) -> bool:
        """End all that runs here of the replica, unless `agent_id` is another agent's. Return whether it has."""
        if agent_id not in (None, self._id):
            return False
        with self._assigning:
            self.assign((), replica)
            self.is_dismissed = not self._workers
        return True

    def dismiss(self, agent_id: str | None = None) -> bool:
        """End all that runs here, unless `agent_id` is another agent's. Return whether it has."""
        replicas = {0, *(replica for replica, _ in self._workers.copy())}
        return all(self.release(replica, agent_id) for replica in sorted(replicas, reverse=True))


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
