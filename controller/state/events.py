"""The controller's decisions, with their reasons."""

import collections
import datetime
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

KEPT_EVENTS = 1000


@dataclass(frozen=True)
class Event:
    time: float
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{datetime.datetime.fromtimestamp(self.time):%Y-%m-%d %H:%M:%S}  {self.kind:<9}  {self.message}"


class EventLog:
    def __init__(self, show: Callable[[Event], None]) -> None:
        self._events: collections.deque[Event] = collections.deque(maxlen=KEPT_EVENTS)
        self._show = show
        self._store: Callable[[Event], None] = lambda event: None
        self.scrub: Callable[[str], str] = str  # takes secrets out

    def store_with(self, store: Callable[[Event], None]) -> None:
        """Pass every event to `store`, the ones so far too."""
        self._store = store
        for event in self.all():
            store(event)

    def add(self, kind: str, message: str, *, is_shown: bool = True) -> None:
        event = Event(time.time(), kind, self.scrub(message))
        self._events.append(event)
        self._store(event)
        if is_shown:
            self._show(event)

    def restore(self, earlier: Iterable[Event]) -> None:
        """Put the last controller's events before this one's."""
        self._events = collections.deque([*earlier, *self._events], KEPT_EVENTS)

    def all(self) -> list[Event]:
        return list(self._events)
