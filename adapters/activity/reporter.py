"""Tell the worker what a scheduler is working on. A thread looks at the requests, so a step pays next to nothing."""

import collections
import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tidegate.adapters.activity.symptoms import SymptomCounter, Tokens
from tidegate.adapters.protocol.activity import RATE_S, RECENT_S, Prefill, TokenCounts, Window
from tidegate.adapters.protocol.link import Link
from tidegate.adapters.protocol.messages import Activity

REPORT_EVERY_S = 0.5
SHOWN_PREFILLS = 8  # the oldest
MAX_ARRIVALS = 10_000  # between two reports, which a frozen worker holds up


class Stage(enum.Enum):
    QUEUED = enum.auto()
    PREFILLING = enum.auto()
    DECODING = enum.auto()


class Progress(NamedTuple):
    prompt_tokens: int
    done_tokens: int  # of the prompt
    cached_tokens: int
    output_tokens: int


class Scheduler(Protocol):
    """One engine's scheduler, as another thread can see it."""

    def requests(self) -> Iterable[tuple[Any, Stage]]: ...

    def progress_of(self, request: Any) -> Progress: ...

    def tokens_of(self, request: Any) -> Tokens: ...

    def cache_usage(self) -> float | None:
        """Return the share of the KV cache that running requests hold."""


@dataclass
class _Counted:
    """The part of a request that is in the totals. It is kept on the request, and so goes with it."""

    seen_at: float
    output_tokens: int  # a resumed request arrives with some
    done_tokens: int = 0
    repeats: bool = False
    has_ended: bool = False


class Reporter:
    def __init__(self, scheduler: Scheduler, rank: int) -> None:
        self._scheduler, self._rank = scheduler, rank
        self._arrivals: collections.deque[Any] = collections.deque(maxlen=MAX_ARRIVALS)
        self._last_seen: list[Any] = []
        self._totals: collections.Counter[str] = collections.Counter()
        self._symptoms = SymptomCounter()
        self._rates = Window(RATE_S, time.monotonic(), TokenCounts())
        self._hits = Window(RECENT_S, time.monotonic(), TokenCounts())

    def start(self, connect: Callable[[], Link]) -> None:
        threading.Thread(target=self._run, args=(connect,), name="tidegate-activity", daemon=True).start()

    def note_arrival(self, request: Any, output_tokens: int) -> None:
        """Call this before the request's first step, since it may have ended by the next look."""
        _counted(request, time.monotonic(), output_tokens)
        self._arrivals.append(request)

    def look(self, now: float) -> Activity:
        live = [(request, stage, self._scheduler.progress_of(request)) for request, stage in self._scheduler.requests()]
        arrivals = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        gone = {id(request): request for request in (*self._last_seen, *arrivals)}
        self._last_seen = [request for request, _, _ in live]
        for request, _, progress in live:
            gone.pop(id(request), None)
            self._count(request, progress, now)
        for request in gone.values():
            self._count(request, self._scheduler.progress_of(request), now)
            if not request.tidegate_counted.has_ended:
                request.tidegate_counted.has_ended = True
                self._symptoms.note_end(self._scheduler.tokens_of(request))

        ages: dict[Stage, list[tuple[float, Progress]]] = {stage: [] for stage in Stage}
        for request, stage, progress in live:
            ages[stage].append((max(0, now - request.tidegate_counted.seen_at), progress))
        queued, prefilling = ages[Stage.QUEUED], sorted(ages[Stage.PREFILLING], reverse=True)
        totals = TokenCounts(**self._totals)
        rate_s, before_rates = self._rates.start(now, totals)
        _, before_hits = self._hits.start(now, totals)
        return Activity(
            self._rank,
            queued_requests=len(queued),
            queued_tokens=sum(progress.prompt_tokens for _, progress in queued),
            longest_queued_s=max((age_s for age_s, _ in queued), default=0),
            prefilling_requests=len(prefilling),
            decoding_requests=len(ages[Stage.DECODING]),
            prefill_left_tokens=sum(progress.prompt_tokens - progress.done_tokens for _, progress in prefilling),
            prefills=tuple(
                Prefill(progress.prompt_tokens, progress.done_tokens, progress.cached_tokens, age_s)
                for age_s, progress in prefilling[:SHOWN_PREFILLS]
            ),
            cache_usage=self._scheduler.cache_usage() if live else 0,
            totals=totals,
            prefill_tokens_per_s=(totals.prefilled_tokens - before_rates.prefilled_tokens) / rate_s,
            output_tokens_per_s=(totals.output_tokens - before_rates.output_tokens) / rate_s,
            recent_prompt_tokens=totals.prompt_tokens - before_hits.prompt_tokens,
            recent_cached_tokens=totals.cached_tokens - before_hits.cached_tokens,
            symptoms=self._symptoms.totals,
        )

    def _count(self, request: Any, progress: Progress, now: float) -> None:
        """Add what is new to the totals. What a preempted request computes again is not counted again."""
        counted = _counted(request, now, progress.output_tokens)
        if progress.done_tokens > counted.done_tokens:
            if not counted.done_tokens:
                self._totals["prompt_tokens"] += progress.prompt_tokens
                self._totals["cached_tokens"] += progress.cached_tokens
                tokens = self._scheduler.tokens_of(request)
                self._symptoms.note_prompt(tokens, progress.cached_tokens, counted.seen_at, now)
            already_tokens = max(counted.done_tokens, progress.cached_tokens)
            self._totals["prefilled_tokens"] += max(0, progress.done_tokens - already_tokens)
            counted.done_tokens = progress.done_tokens
        if progress.output_tokens > counted.output_tokens:
            self._totals["output_tokens"] += progress.output_tokens - counted.output_tokens
            counted.output_tokens = progress.output_tokens
            counted.repeats = counted.repeats or self._symptoms.note_run(self._scheduler.tokens_of(request))

    def _run(self, connect: Callable[[], Link]) -> None:
        with contextlib.suppress(OSError), contextlib.closing(connect()) as link:
            while True:
                time.sleep(REPORT_EVERY_S)
                try:
                    activity = self.look(time.monotonic())
                except Exception:  # a list has changed under the look, or this build's requests have other fields
                    self._arrivals.clear()
                    continue
                with contextlib.suppress(TimeoutError):  # the worker is frozen, and may wake
                    link.send(activity)


def _counted(request: Any, now: float, output_tokens: int) -> _Counted:
    counted: _Counted = vars(request).setdefault("tidegate_counted", _Counted(now, output_tokens))
    return counted
