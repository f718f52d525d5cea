"""Binds each of PyTorch's TCP stores to the address at which its clients look for it.

Left to itself, a store listens on every interface, whatever host it is given. It has no authentication.
"""

import errno
import socket
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import Hooks, Target

_NEW_STORE = Target("torch.distributed", "TCPStore.__init__")
_PARAMETERS = (
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
    "use_libuv",
)


def hooks() -> Hooks:
    return {_NEW_STORE: _new_store}


def _new_store(original: Callable[..., None], store: Any, *args: Any, **kwargs: Any) -> None:
    arguments = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    needs_socket = arguments.get("is_master") and arguments.get("master_listen_fd") is None
    if needs_socket and (listener := _listen(arguments["host_name"], arguments["port"])):
        arguments["port"] = listener.getsockname()[1]
        arguments["master_listen_fd"] = listener.detach()  # the store closes it
    original(store, **arguments)


def _listen(host: str, port: int) -> socket.socket | None:
    """Returns None if the port is taken. PyTorch then shares the store that this process has there, or else raises
    the error on which the engines try another port."""
    family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    try:
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise
