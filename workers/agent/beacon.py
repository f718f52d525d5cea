"""A port on which an agent shows other hosts that it lives, with no Ray in between. It takes no input."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from tidegate.workers.agent.children import TICK_S
from tidegate.workers.node import network
from tidegate.workers.spec import Address

TIMEOUT_S = 5


def start(address: Address, text: Callable[[], str]) -> Address:
    """Send the text to whoever connects. Port 0 is any, and the address that was taken is returned."""
    listener = network.listen_on(address)

    def answer() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(text().encode())
                continue
            time.sleep(TICK_S)  # as with no descriptor free

    threading.Thread(target=answer, name="beacon", daemon=True).start()
    return Address(address.host, listener.getsockname()[1])


def read(address: Address) -> str:
    """Return the beacon's text. Raise an `OSError` if nothing answers there."""
    with socket.create_connection((address.host, address.port), TIMEOUT_S) as link:
        return link.recv(64).decode(errors="replace")
