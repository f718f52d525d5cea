"""The agent's end of the socket by which a container's init lives."""

import contextlib
import json
import socket
import struct
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tidegate.workers.runtimes.container_init import TERMINATE


class Ending(NamedTuple):
    """How the init's last child ended: the engine, or a command of the setup that failed."""

    code: int
    setup_command: str | None = None
    last_lines: Sequence[str] = ()


class Lifeline:
    def __init__(self, path: Path, order: Mapping[str, object]) -> None:
        self.pid = 0  # the init's as this process sees it, once it is there
        self.ending: Ending | None = None
        self._link: socket.socket | None = None
        self._lock = threading.Lock()
        self._cut = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        path.chmod(0o666)
        self._thread = threading.Thread(target=self._attend, args=(json.dumps(order),), name="lifeline", daemon=True)
        self._thread.start()

    @property
    def reached(self) -> bool:
        return self._link is not None

    def terminate(self) -> bool:
        """Have the init ask the engine to leave, and return whether there was an init to tell."""
        with self._lock, contextlib.suppress(OSError):
            if self._link is not None:
                self._link.sendall(TERMINATE)
                return True
        return False

    def cut(self) -> None:
        with self._lock:
            self._cut = True
            for end in filter(None, (self._listener, self._link)):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        self._thread.join(1)  # it reads what the init has sent so far

    def _attend(self, order: str) -> None:
        with contextlib.suppress(OSError, ValueError), self._listener.accept()[0] as link, link.makefile("rb") as lines:
            with self._lock:
                if self._cut:
                    return
                (self.pid, _, _) = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                self._link = link
                link.sendall(order.encode() + b"\n")
            for line in lines:
                self.ending = Ending(**json.loads(line))
