"""A rank's side of the boot, and its reports afterwards. The same for every engine."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tidegate.adapters.governor import Governor, Spans
from tidegate.adapters.hooks import Hook
from tidegate.adapters.messages import (
    Agreement,
    Allowance,
    Confirmation,
    Hello,
    Knobs,
    KvCost,
    Loaded,
    Message,
    Offer,
    Proceed,
    Question,
)
from tidegate.adapters.meter import Meter, open_meter
from tidegate.adapters.stack import Stack

SAMPLE_INTERVAL_S = 0.25

Answer = TypeVar("Answer", bound=Message)


class Rank:
    """An engine's hooks call `hello`, `loaded`, `offer` and `confirm`, in that order, on every rank."""

    def __init__(self, stack: Stack, number: int) -> None:
        self.number = number
        self._stack = stack
        self._link = stack.connect()
        self._governor: Governor | None = None
        self._news = threading.Event()

    @functools.cached_property
    def meter(self) -> Meter:
        return open_meter(self._stack.settings.device, self._stack.settings.limit_bytes)

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Tell the controller the real error before the engine's own handling buries it."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):
                self._link.send(self._stack.failure(self.number, error))
            raise

    def hello(self, hooks: Iterable[Hook]) -> None:
        adapters = self._stack.complete(hooks)
        self._ask(Hello(self.number, os.getpid(), self._stack.engine_version, adapters), Proceed)

    def loaded(self) -> Allowance:
        self.meter.clean_up()
        return self._ask(Loaded(self.meter.read()), Allowance)

    def offer(self, weights_bytes: int, kv: KvCost, margin_fraction: float, model_context_tokens: int) -> Agreement:
        self.meter.clean_up()
        return self._ask(Offer(self.meter.read(), weights_bytes, kv, margin_fraction, model_context_tokens), Agreement)

    def confirm(self, kv_tokens: int, max_chunk_tokens: int, chunk_alignment_tokens: int) -> Knobs:
        """The last round. Sampling starts only now, because a CUDA call from a thread can spoil a graph capture."""
        self.meter.clean_up()
        knobs = self._ask(Confirmation(self.meter.read(), kv_tokens, max_chunk_tokens, chunk_alignment_tokens), Knobs)
        self.meter.take_peaks()
        self._governor = Governor(self.meter, knobs)
        threading.Thread(target=self._report, args=(self._governor,), name="tidegate-sampler", daemon=True).start()
        return knobs

    def apply(self, knobs: Knobs) -> Knobs:
        """Returns the knobs now in force."""
        assert self._governor is not None
        self._governor.apply(knobs)
        self._news.set()
        return self._governor.knobs

    def after_prefill(self, read_spans: Callable[[], Spans]) -> None:
        if self._governor is not None:  # warm-up runs prefills too
            self._governor.after_prefill(read_spans)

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
