"""The socket through which a worker directs the gateway of its node. It is in no folder, and goes with its holders."""

import dataclasses
import json
import os
import socket
import struct
from typing import Any, TypeVar

from tidegate.adapters.protocol.wire import restore

Record = TypeVar("Record")
_CREDENTIALS = struct.Struct("iII")


def address_for(name: str) -> str:
    """The same for all workers of one Ray node, since that is their parent."""
    return f"\0tidegate-gateway-{os.getuid()}-{os.getppid()}-{name}"


def is_ours(link: socket.socket) -> bool:
    """Any user can connect to such a socket, or take its name."""
    _, uid, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.getuid())


def encode(record: Any) -> bytes:
    return json.dumps(dataclasses.asdict(record)).encode() + b"\n"


def decode(kind: type[Record], line: bytes) -> Record:
    return restore(kind, json.loads(line))
