"""The events of a deployment in its state folder: a line of JSON for the format, then one for each event."""

import contextlib
import dataclasses
import json
import os
import threading
from pathlib import Path

from tidegate.controller import storage
from tidegate.controller.errors import Refusal
from tidegate.controller.state.events import KEPT_EVENTS, Event

MAX_FILE_BYTES = 4 << 20  # then the older half is dropped
MAX_MESSAGE_CHARS = 64 << 10
_HEADER = {"format": "tidegate-events", "version": 1}


class EventFile:
    """For the one controller that has the folder. Events that cannot be stored are still shown."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / storage.EVENTS
        self._lock = threading.Lock()
        self._is_sound = False  # it has this format, and does not end in a line that was cut short

    def append(self, event: Event) -> None:
        with self._lock:
            try:
                if not self._is_sound or self._path.stat().st_size > MAX_FILE_BYTES:
                    self._rewrite()
                with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND), "ab") as file:
                    file.write(_line(event))
                self._is_sound = True
            except OSError:
                self._is_sound = False

    def _rewrite(self) -> None:
        lines: list[bytes] = []
        with contextlib.suppress(Refusal):
            lines = [_line(event) for event in read(self._path.parent)]
        size_bytes = sum(map(len, lines))
        while size_bytes > MAX_FILE_BYTES // 2:
            size_bytes -= len(lines.pop(0))
        storage.save_private(self._path, b"".join([json.dumps(_HEADER).encode() + b"\n", *lines]))


def read(folder: Path) -> list[Event]:
    """Return the last events, oldest first. A line that a power cut or a full disk has broken is skipped."""
    path = folder / storage.EVENTS
    try:
        header, *lines = path.read_bytes().split(b"\n")
        if json.loads(header) != _HEADER:
            raise ValueError
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Refusal(f"{path}: {error.strerror}") from error
    except ValueError:
        raise Refusal(f"{path} is not a file of events of version {_HEADER['version']}") from None
    events = []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(line)
            events.append(Event(float(fields["time"]), str(fields["kind"]), str(fields["message"])))
    return events[-KEPT_EVENTS:]


def _line(event: Event) -> bytes:
    return json.dumps(dataclasses.asdict(event) | {"message": event.message[:MAX_MESSAGE_CHARS]}).encode() + b"\n"
