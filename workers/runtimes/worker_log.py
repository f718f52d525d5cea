"""A worker's log: the output of all its generations, which a reader can follow by a position."""

import collections
import contextlib
import datetime
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.workers.runtimes.process import KEPT_LINES, open_log
from tidegate.workers.spec import LogPage

PAGE_CHARS = 4 << 20  # for a reader that follows, and then asks again


@dataclass
class _Generation:
    takes_requests: bool = False


class WorkerLog:
    def __init__(self) -> None:
        self._id = secrets.token_hex(8)
        self._lines: collections.deque[tuple[str, bool]] = collections.deque(maxlen=KEPT_LINES)
        self._count = 0
        self._generation = _Generation()
        self._lock = threading.Lock()

    def begin(self, number: int, path: Path) -> Callable[[str], None]:
        """Mark a new generation, here and in the log file. Return what takes that generation's lines."""
        self._generation = generation = _Generation()

        def add(line: str) -> None:
            with self._lock:
                self._lines.append((line, generation.takes_requests))
                self._count += 1

        mark = f"--- generation {number} starts at {datetime.datetime.now():%Y-%m-%d %H:%M:%S} ---"
        add(mark)
        with contextlib.suppress(OSError), open_log(path) as file:
            print(mark, file=file)
        return add

    def expect_requests(self) -> None:
        """Note that whatever the running generation prints from now on may quote a client."""
        self._generation.takes_requests = True

    def read(self) -> tuple[LogPage, list[bool]]:
        """Return all that is kept, and for each line whether it may quote a client."""
        with self._lock:
            page = LogPage(self._id, self._count, tuple(line for line, _ in self._lines))
            return page, [may_quote for _, may_quote in self._lines]


def select(whole: LogPage, lines: int, after: Sequence[str], is_wanted: Callable[[str], bool]) -> LogPage:
    """Return the last `lines` wanted lines, or with `after` those that follow the reader's position.

    A reader that has no position in this log has followed another worker so far, and gets this log from its start.
    """
    if not after:
        return LogPage(whole.log_id, whole.end, tuple(filter(is_wanted, whole.lines))[-lines:])
    first = whole.end - len(whole.lines)
    read_count = whole.lines_read(after) or 0
    end, chars, selected = max(first, read_count), 0, []
    for line in whole.lines[end - first :]:
        if chars >= PAGE_CHARS:
            break
        end += 1
        if is_wanted(line):
            selected.append(line)
            chars += len(line)
    return LogPage(whole.log_id, end, tuple(selected), missed_lines=max(0, first - read_count))
