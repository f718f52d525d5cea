"""Lets `tidegate stop` wait for a `serve --hosts` on its own machine, which ends only once every host is clear."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator


@contextlib.contextmanager
def shown(admin: str) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as sign:
        with contextlib.suppress(OSError):  # another one follows the same deployment
            sign.bind(_name(admin))
            sign.listen()
        yield


def is_shown(admin: str) -> bool:
    with socket.socket(socket.AF_UNIX) as link:
        link.setblocking(False)
        return link.connect_ex(_name(admin)) in (0, errno.EAGAIN)


def await_end(admin: str, timeout_s: float) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout_s)
        link.connect(_name(admin))
        link.recv(1)


def _name(admin: str) -> str:
    """Name the socket by the port alone, since a host has many spellings. It goes with its process."""
    return f"\0tidegate-{os.getuid()}-{admin.rpartition(':')[2]}"
