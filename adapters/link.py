"""An engine process's end of the local socket to its worker."""

import socket
import threading

from tidegate.adapters.messages import Message, Question, decode, encode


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

    def ask(self, question: Question) -> Message:
        """Block until the controller has heard from every rank. If it refuses, the worker ends this process."""
        self.send(question)
        line = self._lines.readline()
        if not line:
            raise ConnectionError("Tidegate's worker closed the link")
        return decode(line)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
