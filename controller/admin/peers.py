"""Whose process is at the other end of a connection on loopback."""

import os
from pathlib import Path

_ESTABLISHED = "01"


def is_own_user(peer: str, listening_port: int) -> bool:
    """Or root. `peer` is as gRPC gives it, such as `ipv4:127.0.0.1:40000`."""
    ports = f":{int(peer.rpartition(':')[2]):04X}", f":{listening_port:04X}"
    tables = (path.read_text() for path in Path("/proc/net").glob("tcp*") if path.name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    found = [(row[3], int(row[7])) for row in rows if (row[1][-5:], row[2][-5:]) == ports]
    return bool(found) and all(state == _ESTABLISHED and uid in (0, os.getuid()) for state, uid in found)
