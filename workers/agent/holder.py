"""The agent's side of `protocol.holding`: it keeps memory alive by its descriptors, and never maps or reads it."""

import contextlib
import fcntl
import itertools
import os
import resource
import socket
import stat
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidegate.adapters.protocol.holding import MAX_DESCRIPTORS, Slab, receive, send

LOW_DESCRIPTORS = 1024  # stay free for the rest of the agent, since `select` takes no higher ones


@dataclass
class _Shelf:
    label: Any = None
    descriptors: dict[Slab, int] = field(default_factory=dict)


class Holder:
    """All that it holds goes back with `clear`, or when the agent ends."""

    def __init__(self) -> None:
        self._shelves: dict[str, _Shelf] = {}
        self._lock = threading.RLock()
        self._sockets: dict[socket.socket, str] = {}  # the listeners and their links, each with its launch's path

    def listen(self, path: str) -> None:
        """Serve the processes of one launch, and no longer those of the last. The path's folder must be private."""
        self.stop_listening()
        self.listen_too(path)

    def listen_too(self, path: str) -> None:
        """Serve a standby's processes as well."""
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with self._lock:
            self._sockets[listener] = path
        listener.bind(path)
        Path(path).chmod(0o666)  # a container's user may not be the agent's
        listener.listen()
        threading.Thread(target=self._accept, args=(listener,), name="holder", daemon=True).start()

    def stop_listening(self, path: str | None = None) -> None:
        """No longer serve the launch of that path, or else any."""
        with self._lock:
            for link in [link for link, its_path in self._sockets.items() if path in (None, its_path)]:
                del self._sockets[link]
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)

    def label(self, name: str) -> Any:
        return self._shelves.get(name, _Shelf()).label

    def size_bytes(self, name: str) -> int:
        with self._lock:
            return sum(itertools.starmap(_held_bytes, self._shelves.get(name, _Shelf()).descriptors.items()))

    def clear(self, *names: str) -> bool:
        """Let go of those shelves, or else of all. Return whether they had any memory."""
        with self._lock:
            shelves = [self._shelves.pop(name, _Shelf()) for name in names or list(self._shelves)]
            descriptors = [descriptor for shelf in shelves for descriptor in shelf.descriptors.values()]
            for descriptor in descriptors:
                os.close(descriptor)
            return bool(descriptors)

    def _accept(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                link, _ = listener.accept()
                with self._lock:
                    if listener in self._sockets:
                        self._sockets[link] = self._sockets[listener]
                threading.Thread(target=self._serve, args=(link,), name="holder-link", daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError):
            while True:
                (method, name, arguments), descriptors = receive(link)
                received = next(iter(descriptors), None)
                with self._lock:
                    try:
                        answer, held = self._answer(link, method, name, arguments, received)
                        refusal = ""
                    except OSError as error:
                        answer, held, refusal = None, [], str(error)
                    finally:
                        for descriptor in descriptors:
                            os.close(descriptor)
                    with contextlib.suppress(BrokenPipeError):  # one that has stopped waiting has sent a `clear` too
                        send(link, [answer, refusal], held)

    def _answer(
        self, link: socket.socket, method: str, name: str, arguments: list[Any], received: int | None
    ) -> tuple[object, list[int]]:
        if link not in self._sockets:
            raise OSError("this launch is over")
        shelf = self._shelves.setdefault(name, _Shelf())
        match method:
            case "label":
                return shelf.label, []
            case "size_bytes":
                return self.size_bytes(name), []
            case "get":
                slabs = list(shelf.descriptors)[arguments[0] : arguments[0] + MAX_DESCRIPTORS]
                return slabs, [shelf.descriptors[slab] for slab in slabs]
            case "set_label":
                shelf.label = arguments[0]
            case "put":
                _drop(shelf, Slab(*arguments))
                shelf.descriptors[Slab(*arguments)] = _duplicate(received)
            case "drop":
                _drop(shelf, Slab(*arguments))
            case "clear":
                self.clear(name)
            case _:
                raise OSError(f"{method} is no call of the holder")
        return None, []


def _drop(shelf: _Shelf, slab: Slab) -> None:
    if slab in shelf.descriptors:
        os.close(shelf.descriptors.pop(slab))


def _duplicate(descriptor: int | None) -> int:
    """A GPU's cache takes 16 descriptors for each GiB, which is more than the usual soft limit allows."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if descriptor is not None:
        with contextlib.suppress(OSError):
            return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, LOW_DESCRIPTORS)
    raise OSError(f"it may open only {most:,} files; raise `ulimit -Hn`")


def _held_bytes(slab: Slab, descriptor: int) -> int:
    """A memfd has memory only where it has been written."""
    facts = os.fstat(descriptor)
    return facts.st_blocks * 512 if stat.S_ISREG(facts.st_mode) else slab.size_bytes
