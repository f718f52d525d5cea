"""The way to the knobs across generations: a tuning loop for each, and the pins in between."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from tidegate.controller.errors import NotReady
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.tuning import readings
from tidegate.controller.tuning.cache_control import CacheControl
from tidegate.controller.tuning.control import KnobControl
from tidegate.controller.tuning.knobs import repin
from tidegate.controller.tuning.learning import Learning
from tidegate.controller.tuning.loop import KnobChange, TuningLoop, Workers
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.settings import TuningSettings


class TuningService:
    def __init__(self, settings: TuningSettings, board: Board, pins: Pins, profiles: Profiles) -> None:
        self.settings, self._board, self._pins, self._profiles = settings, board, pins, profiles
        self._loop: TuningLoop | None = None

    def open(self, workers: Workers, booted: Booted) -> TuningLoop:
        """Make the loop for that generation. It has the first knobs, and runs from `start` on."""
        can_resize = all(confirmed.addresses for confirmed in booted.confirmations.values())
        cache = CacheControl(booted) if can_resize else None
        learning = Learning(self.settings, booted, self._profiles, cache)
        events, room = self._board.events, self._board.snapshot.room
        control = KnobControl(self.settings, booted.capabilities, learning.plan(), self._pins, events, cache, room)
        self._loop = TuningLoop(self._board, workers, learning, control)
        return self._loop

    def start(self) -> None:
        assert self._loop is not None
        reader = functools.lru_cache(1)(functools.partial(readings.reader, self._board))  # an apply may change the URL
        self._loop.start(lambda: reader(self.settings.prometheus_url)())

    def close(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close()

    def submit(self, pin: Mapping[str, float], unpin: Sequence[str]) -> "Future[KnobChange]":
        """Ask for a change, from any thread. With no engine, a pin can only be lifted: it may be why none boots."""
        if (loop := self._loop) is not None:
            return loop.submit(pin, unpin)
        if pin or not unpin:
            raise NotReady("knobs can be pinned only while it serves")
        repin({}, {}, unpin, {})
        warnings, answer = self._pins.update({}, unpin), Future[KnobChange]()
        pinned = sorted(name for name, value in self._pins.values.items() if value is not None)
        answer.set_result(KnobChange(None, tuple(pinned), warnings))
        return answer
