"""Whose process is at the other end of a connection on loopback."""

import os
from pathlib import Path

_ESTABLISHED = "01"


def is_own_user(peer_port: int, listening_port: int) -> bool:
    """Tell whether the socket that has connected from that port belongs to this process's user, or to root."""
    ports = f":{peer_port:04X}", f":{listening_port:04X}"
    tables = (path.read_text() for path in Path("/proc/net").glob("tcp*") if path.name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    sockets = [(row[3], int(row[7])) for row in rows if (row[1][-5:], row[2][-5:]) == ports]
    return bool(sockets) and all(state == _ESTABLISHED and uid in (0, os.getuid()) for state, uid in sockets)
