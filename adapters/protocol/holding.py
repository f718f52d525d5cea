"""How a process has its node's agent hold memory, so that the memory outlives the process.

The agent has *shelves*. Each has a label, and a file descriptor for each of its *slabs*. A request and its reply are
one packet each: JSON, with any descriptors.
"""

import array
import contextlib
import json
import os
import socket
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

MAX_PACKET_BYTES = 1 << 16
MAX_DESCRIPTORS = 128  # in a packet
TIMEOUT_S = 10


class Slab(NamedTuple):
    """A piece of memory, by its place in one of its owner's ranges of addresses."""

    region: int
    offset_bytes: int
    size_bytes: int


def send(link: socket.socket, content: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(link, [json.dumps(content).encode()], descriptors)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """Return a packet's content and its descriptors, which the caller must close. No child inherits them."""
    descriptors = array.array("i")
    room_bytes = socket.CMSG_LEN(MAX_DESCRIPTORS * descriptors.itemsize)
    packet, ancillary, _, _ = link.recvmsg(MAX_PACKET_BYTES, room_bytes, socket.MSG_CMSG_CLOEXEC)
    if not packet:
        raise ConnectionError("the link was closed")
    for _, _, data in ancillary:
        descriptors.frombytes(data)
    return json.loads(packet), list(descriptors)


class Shelf:
    """One shelf, as its owner sees it. Only `slabs` raises: any other call that fails abandons the shelf.

    So a fault of the agent never fails a step or a resize, and no memory stays held that its owner has given up.
    """

    def __init__(self, path: str, name: str, connects: bool = True) -> None:
        """Until it is connected, it looks empty and takes nothing."""
        self._path, self._name = path, name
        self.problem = ""  # why it is abandoned
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.settimeout(TIMEOUT_S)
        self._is_connected = False
        if connects:
            self.connect()

    def connect(self) -> None:
        self._is_connected = True
        try:
            self._link.connect(self._path)
        except OSError as error:
            self.problem = f"the node's agent cannot be reached: {error}"

    def label(self) -> Any:
        return self._try("label")

    def size_bytes(self) -> int:
        return int(self._try("size_bytes") or 0)

    def set_label(self, label: object) -> None:
        self._try("set_label", label)

    def put(self, slab: Slab, descriptor: int) -> None:
        """The caller's descriptor stays open."""
        self._try("put", *slab, descriptors=[descriptor])

    def drop(self, slab: Slab) -> None:
        """Return once the agent has closed its descriptor."""
        self._try("drop", *slab)

    def clear(self) -> None:
        self._try("clear")

    def slabs(self) -> Generator[tuple[Slab, int], None, None]:
        """Yield each slab with a descriptor, which is open until the next one is asked for."""
        if self.problem:
            raise OSError(self.problem)
        number = 0
        while (reply := self._ask("get", number))[0]:
            places, descriptors = reply
            try:
                if len(descriptors) != len(places):
                    raise OSError("a descriptor of the agent's has not arrived")
                yield from zip((Slab(*place) for place in places), descriptors, strict=True)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            number += len(places)

    def abandon(self, problem: str) -> None:
        """Have the agent let go of all slabs, and take no more. One that is frozen does so when it thaws."""
        if not self.problem:
            self.problem = problem
            with contextlib.suppress(OSError), self._link:
                self._ask("clear")

    def _try(self, method: str, *arguments: object, descriptors: Sequence[int] = ()) -> Any:
        if self.problem:
            return None
        try:
            return self._ask(method, *arguments, descriptors=descriptors)[0]
        except OSError as error:
            self.abandon(f"the node's agent does not hold the memory: {error}")
            return None

    def _ask(self, method: str, *arguments: object, descriptors: Sequence[int] = ()) -> tuple[Any, list[int]]:
        if not self._is_connected:
            return None, []
        send(self._link, [method, self._name, arguments], descriptors)
        (answer, refusal), received = receive(self._link)
        if refusal:
            raise OSError(refusal)
        return answer, received
