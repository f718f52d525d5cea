"""The file with a line for each request. A thread writes it, so that a slow disk holds up no stream."""

import collections
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MAX_UNWRITTEN_LINES = 10_000


class RequestLog:
    def __init__(self, report_problem: Callable[[str], None]) -> None:
        self.path: str | None = None
        self._report_problem = report_problem
        self._unwritten: collections.deque[str] = collections.deque()
        self._writer = ThreadPoolExecutor(1)

    def use(self, path: str | None) -> None:
        """A new file is opened at once, so that a problem with it shows before any request."""
        if path and path != self.path:
            self._writer.submit(self._append, path, "")
        self.path = path

    def add(self, fields: Mapping[str, object]) -> None:
        if len(self._unwritten) >= MAX_UNWRITTEN_LINES:
            self._report_problem("it leaves lines out of gateway.request_log, whose disk does not keep up")
        elif self.path:
            self._unwritten.append(json.dumps(fields) + "\n")
            self._writer.submit(self._flush, self.path)

    def _flush(self, path: str) -> None:
        if lines := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
            self._append(path, "".join(lines))

    def _append(self, path: str, text: str) -> None:
        """The file is opened each time, so it may be moved away or deleted."""
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
                file.write(text)
        except OSError as error:
            self._report_problem(f"it cannot write gateway.request_log, {path}: {error.strerror}")
