"""The calling end of a local socket between a worker and its engine."""

import socket
import threading

from tidegate.adapters.protocol.messages import Message, decode, encode


class Link:
    def __init__(self, path: str, timeout_s: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout_s)
        self._socket.connect(path)
        self._lines = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending:
            self._socket.sendall(encode(message))

    def ask(self, question: Message) -> Message:
        """In a boot, blocks until every rank has asked. If the controller refuses, the worker ends this process."""
        self.send(question)
        line = self._lines.readline()
        if not line:
            raise ConnectionError("the link was closed")
        return decode(line)

    def ask_patiently(self, question: Message) -> Message:
        """Ask with no deadline, as a standby does. The controller has one for a boot."""
        timeout_s = self._socket.gettimeout()
        self._socket.settimeout(None)
        try:
            return self.ask(question)
        finally:
            self._socket.settimeout(timeout_s)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
