"""Calls to a node's agent, over a socket that is in no folder and goes with its process.

Ray sends this module to nodes that have no Tidegate, so it keeps to the standard library.
"""

import os
import pickle
import socket
import struct
from pathlib import Path
from typing import Any

_CREDENTIALS = "iII"  # as a text, since Ray cannot send a `Struct`


class AgentGone(Exception):
    """The node has no agent for this deployment, or it has ended during the call."""


def socket_name(key: str) -> str:
    """Containers on a host's network share these names, and each needs an agent of its own."""
    return f"\0tidegate-agent-{os.getuid()}-{_pid_namespace('self')}-{key}"


def is_ours(link: socket.socket) -> bool:
    """Any user can connect to such a socket, or take its name. So can a container on the host's network.

    Nothing is read from either, since a call can run code.
    """
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize(_CREDENTIALS))
    pid, uid, _ = struct.unpack(_CREDENTIALS, credentials)
    try:
        return bool(uid == os.getuid() and _pid_namespace(pid) == _pid_namespace("self"))
    except FileNotFoundError:  # it has ended, or this namespace cannot see it
        raise ConnectionResetError from None
    except OSError:
        return False


def _pid_namespace(process: int | str) -> int:
    return Path(f"/proc/{process}/ns/pid").stat().st_ino


def call(
    key: str, worker: tuple[int, int] | None, method: str, *arguments: object, timeout_s: float | None = None
) -> Any:
    """Call a method of the worker of that replica and index, or else of the node. Its error is raised here."""
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout_s)
        try:
            link.connect(socket_name(key))
            if not is_ours(link):
                raise PermissionError("another user or a container has taken the name of the agent's socket")
            link.sendall(pickle.dumps((worker, method, arguments)))
            with link.makefile("rb") as answer:
                result, error = pickle.load(answer)
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            raise AgentGone("its agent has ended") from None
    if error is not None:
        raise error
    return result


def call_if_there(key: str, method: str, *arguments: object) -> Any:
    """Call a method of the node, and return None where there is no agent."""
    try:
        return call(key, None, method, *arguments)
    except AgentGone:
        return None
