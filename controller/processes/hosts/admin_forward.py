"""Bring the first host's admin API to a port of this machine, for this user alone.

The controller takes all that comes out of an SSH link for its own user's. A port that `ssh` forwards itself is open to
every user, so `ssh` forwards a socket in a private folder, and this port leads there.
"""

import contextlib
import socket
import tempfile
import threading
from collections.abc import Iterator

from tidegate.controller.admin import peers
from tidegate.workers.node import network
from tidegate.workers.spec import Address

READ_BYTES = 1 << 16


@contextlib.contextmanager
def forwarding(address: Address) -> Iterator[list[str]]:
    """Listen at that address, and yield the options with which `ssh` leads on to the same one on the host."""
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="tidegate-admin-", dir="/tmp") as folder:
        path = f"{folder}/socket"
        listener = network.listen_on(address)
        threading.Thread(target=_accept, args=(listener, path), daemon=True).start()
        yield ["-oStreamLocalBindUnlink=yes", f"-L{path}:{address}"]


def _accept(listener: socket.socket, path: str) -> None:
    while True:
        with contextlib.suppress(ConnectionError):
            caller, (_, caller_port, *_) = listener.accept()
            if peers.is_own_user(caller_port, listener.getsockname()[1]):
                threading.Thread(target=_relay, args=(caller, path), daemon=True).start()
            else:
                caller.close()


def _relay(caller: socket.socket, path: str) -> None:
    with caller, socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError):
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.connect(path)
        answers = threading.Thread(target=_copy, args=(link, caller), daemon=True)
        answers.start()
        _copy(caller, link)
        answers.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(READ_BYTES):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
