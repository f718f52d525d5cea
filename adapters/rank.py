"""A rank's side of the boot, and its reports afterwards. The same for every engine."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tidegate.adapters import probe
from tidegate.adapters.governor import Governor, Spans
from tidegate.adapters.hooks import Hooks, Need
from tidegate.adapters.messages import (
    Agreement,
    Allowance,
    Barrier,
    Confirmation,
    Go,
    Hello,
    Knobs,
    Loaded,
    Measurement,
    Message,
    Offer,
    Probed,
    Probing,
    Proceed,
    Question,
    Reach,
    Reading,
    Rung,
)
from tidegate.adapters.meter import Meter, open_meter
from tidegate.adapters.settling import settled
from tidegate.adapters.stack import Stack

SAMPLE_INTERVAL_S = 0.25

Answer = TypeVar("Answer", bound=Message)


class Rank:
    """An engine's hooks call `hello`, `loaded`, `probe`, `offer` and `confirm`, in that order, on every rank."""

    def __init__(self, stack: Stack, number: int) -> None:
        self.number = number
        self.settings = stack.settings
        self._stack = stack
        self._link = stack.connect()
        self._governor: Governor | None = None
        self._news = threading.Event()

    @functools.cached_property
    def meter(self) -> Meter:
        return open_meter(self.settings.device, self.settings.limit_bytes)

    @contextlib.contextmanager
    def reporting_errors(self, during: str = "") -> Iterator[None]:
        """Tell the controller the real error before the engine's own handling buries it."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):
                self._link.send(self._stack.failure(self.number, error, during))
            raise

    def hello(self, needs: Iterable[Need], hooks: Hooks) -> None:
        adapters = self._stack.complete(needs, hooks)
        self._ask(Hello(self.number, os.getpid(), self._stack.engine_version, adapters), Proceed)

    def loaded(self) -> Allowance:
        self._clean_up()
        return self._ask(Loaded(self.meter.read()), Allowance)

    def probe(
        self, set_up: Callable[[], probe.RunStep], tear_down: Callable[[], None], reach: Reach
    ) -> tuple[Probed, int]:
        """Also returns the bytes that `tear_down` freed. It runs on every path, after half a `set_up` too."""
        started = time.monotonic()
        measured: list[Measurement] = []
        try:
            with self.reporting_errors("the probe's set-up"):
                run = set_up()
                self.meter.release()
                self._ask(Barrier(), Proceed)
            while isinstance(rung := self._link.ask(Probing(self.meter.read(), reach, tuple(measured))), Rung):
                with self.reporting_errors(f"the probe of {rung}"):  # at once: the others wait in a collective
                    if not measured:  # the first step of all compiles kernels, with garbage that never comes back
                        run(rung)
                        self.meter.clean_up()
                    measured.append(probe.measure(self.meter, run, rung))
            held_bytes = self.meter.read().allocated_bytes
            del run
        finally:
            tear_down()
            self.meter.clean_up()
        freed_bytes = held_bytes - self.meter.read().allocated_bytes
        return Probed(tuple(measured), reach.requests, time.monotonic() - started), freed_bytes

    def measure(self) -> Reading:
        """What stays, once no rank has garbage or a step in flight."""
        self._clean_up()
        return settled(self.meter.read)

    def offer(self, offer: Offer) -> Agreement:
        agreement = self._ask(offer, Agreement)
        self.meter.release()
        return agreement

    def confirm(self, kv_tokens: int, context_tokens: int, max_chunk_tokens: int, chunk_alignment_tokens: int) -> Go:
        """The last round. Sampling starts only now, because a CUDA call from a thread can spoil a graph capture."""
        go = self._ask(
            Confirmation(self.measure(), kv_tokens, context_tokens, max_chunk_tokens, chunk_alignment_tokens), Go
        )
        self.meter.take_peaks()
        self._governor = Governor(self.meter, go.knobs)
        threading.Thread(target=self._report, args=(self._governor,), name="tidegate-sampler", daemon=True).start()
        return go

    def apply(self, knobs: Knobs) -> Knobs:
        """Returns the knobs now in force."""
        assert self._governor is not None
        self._governor.apply(knobs)
        self._news.set()
        return self._governor.knobs

    def after_prefill(self, read_spans: Callable[[], Spans]) -> None:
        if self._governor is not None:  # the probe and the warm-up run prefills too
            self._governor.after_prefill(read_spans)

    def _clean_up(self) -> None:
        self.meter.clean_up()
        self._ask(Barrier(), Proceed)

    def _ask(self, question: Question, kind: type[Answer]) -> Answer:
        answer = self._link.ask(question)
        assert isinstance(answer, kind), f"{answer} is no answer to {question}"
        return answer

    def _report(self, governor: Governor) -> None:
        while True:
            self._news.clear()
            try:
                self._link.send(governor.sample())
            except ConnectionError:
                return
            except Exception:
                governor.count_fault()
            self._news.wait(SAMPLE_INTERVAL_S)
