"""Addresses, ports and plain HTTP on the worker's own node."""

import collections
import json
import random
import socket
import urllib.error
import urllib.request
from typing import Any

import psutil

from tidegate.workers.spec import Address, LaunchError

# Below Linux's ephemeral range, where no outgoing connection takes the port while the engine starts.
_QUIET_PORTS = range(20000, 32000)
_handed_out: collections.deque[int] = collections.deque(maxlen=1000)

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def try_bind(address: Address) -> None:
    """Raises the `OSError` that a server would get here."""
    listen_on(address).close()


def listen_on(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server((address.host, address.port), family=family, backlog=4096)


def free_port() -> int:
    """Return a free port that was not handed out lately, since an engine binds its port only minutes later."""
    for port in (port for port in random.sample(_QUIET_PORTS, 100) if port not in _handed_out):
        try:
            try_bind(Address("0.0.0.0", port))
        except OSError:
            continue
        _handed_out.append(port)
        return port
    raise LaunchError(f"found no free port between {_QUIET_PORTS.start} and {_QUIET_PORTS.stop}")


def interface_of(host: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            return name
    return None


def answers(url: str, timeout_s: float = 2, errors_too: bool = False) -> bool:
    try:
        _direct.open(url, timeout=timeout_s).close()
    except urllib.error.HTTPError:
        return errors_too
    except OSError:
        return False
    return True


def get_json(url: str, timeout_s: float, max_bytes: int) -> Any:
    with _direct.open(url, timeout=timeout_s) as response:
        return json.loads(response.read(max_bytes))


def post_json(url: str, body: Any, token: str, timeout_s: float) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    with _direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=timeout_s) as response:
        return json.load(response)
