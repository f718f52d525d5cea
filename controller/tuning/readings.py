"""The tuner's readings: from the controller's own snapshot, and from a Prometheus server that scrapes it."""

import dataclasses
import functools
import http.client
import json
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable, Mapping

from tidegate.controller.config.entries import index_of
from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Snapshot
from tidegate.controller.tuning.rule import RankMemory, Readings
from tidegate.workers.node import network

AVAILABLE, HEADROOM = "tidegate_memory_available_bytes", "tidegate_memory_headroom_bytes"
AGE, KV_TOKENS = "tidegate_sample_age_seconds", "tidegate_kv_tokens"
RETURNED = "tidegate_kv_returned_bytes"
STALE_S = 5  # a rank reports many times in that
QUERY_TIMEOUT_S = 2
MAX_ANSWER_BYTES = 16 << 20
PROMETHEUS_STALE_S = 75  # Prometheus scrapes once a minute unless told otherwise

Series = tuple[str, Mapping[str, str], float]  # a name, labels and a value


def reader(board: Board, prometheus_url: str | None) -> Callable[[], Readings]:
    """Return what gives the tuner its readings, for one generation."""

    def reported() -> Readings:
        return from_snapshot(board.snapshot)

    warn = functools.partial(board.events.add, "warning")
    identity = board.snapshot.identity
    if not prometheus_url:
        return reported
    return Prometheus(
        prometheus_url, identity.name, reported, warn, index_of(identity.replica), identity.model_name
    ).read


def from_snapshot(snapshot: Snapshot) -> Readings:
    """Return the very figures that the metrics show, as far as they are fresh."""
    ranks = {
        rank: RankMemory(
            sample.headroom_bytes,
            sample.reading.usable_bytes,
            age_s,
            sample.cache.returned_bytes if sample.cache else 0,
        )
        for rank, (sample, age_s) in snapshot.samples().items()
        if age_s <= STALE_S
    }
    return Readings(ranks, may_rise=len(ranks) == len(snapshot.engine.hellos))


class Prometheus:
    """It is asked in a thread of its own, so that a server which hangs delays no reaction to the ranks' readings."""

    def __init__(
        self,
        url: str,
        deployment: str,
        reported: Callable[[], Readings],
        warn: Callable[[str], None],
        replica: int = 0,
        model: str = "",
    ) -> None:
        self._url, self._reported, self._warn = url.rstrip("/"), reported, warn
        labels = replica or "0|"  # a sole replica's series have no such label
        of_model = f",model={json.dumps(model, ensure_ascii=False)}" if model else ""
        self._selector = f'{{deployment={json.dumps(deployment)},replica=~"{labels}"{of_model}}}'
        self._started = time.monotonic()
        self._asking: threading.Thread | None = None
        self._answer: tuple[Mapping[int, RankMemory], float] = ({}, self._started)  # with when it came
        self._error, self._warned = "", False

    def read(self) -> Readings:
        """Add its last answer to the ranks' own readings. Nothing may rise unless it has fresh figures of all ranks."""
        if self._asking is None or not self._asking.is_alive():
            self._asking = threading.Thread(target=self._ask, name="prometheus", daemon=True)
            self._asking.start()
        readings, now, (answer, answered_at) = self._reported(), time.monotonic(), self._answer
        stale_s = min(PROMETHEUS_STALE_S, now - self._started)  # older samples are an earlier deployment's
        aged = {rank: dataclasses.replace(m, age_s=m.age_s + now - answered_at) for rank, m in answer.items()}
        scraped = {rank: memory for rank, memory in aged.items() if memory.age_s <= stale_s}
        is_whole = bool(scraped) and readings.ranks.keys() <= scraped.keys()
        if is_whole:
            self._warned = False
        elif not self._warned and (self._error or now - self._started > PROMETHEUS_STALE_S):
            self._warned = True
            problem = self._error or "it has no fresh samples of this deployment; does it scrape metrics.listen?"
            self._warn(f"no knob rises until Prometheus at {self._url} answers: {problem}")
        return Readings(readings.ranks, scraped, may_rise=readings.may_rise and is_whole)

    def _ask(self) -> None:
        try:
            self._answer, self._error = (_by_rank(self._series()), time.monotonic()), ""
        except (OSError, ValueError, LookupError, TypeError, OverflowError, http.client.HTTPException) as error:
            self._answer, self._error = ({}, time.monotonic()), f"{type(error).__name__}: {error}"

    def _series(self) -> Iterable[Series]:
        age = AGE + self._selector
        queries = {name: name + self._selector for name in (HEADROOM, AVAILABLE, RETURNED)}
        at = None  # one instant for all, so that they are of one scrape
        for name, query in {AGE: f"{age} + (time() - timestamp({age}))", **queries}.items():
            form = urllib.parse.urlencode({"query": query, **({"time": at} if at else {})})
            answer = network.get_json(f"{self._url}/api/v1/query?{form}", QUERY_TIMEOUT_S, MAX_ANSWER_BYTES)
            for result in answer["data"]["result"]:
                at, value = result["value"]
                yield name, result["metric"], float(value)


def _by_rank(series: Iterable[Series]) -> dict[int, RankMemory]:
    """A rank that is scraped twice counts with its youngest sample."""
    joined: dict[frozenset[tuple[str, str]], dict[str, float]] = {}
    for name, labels, value in series:
        joined.setdefault(frozenset(item for item in labels.items() if item[0] != "__name__"), {})[name] = value
    needed = {HEADROOM, AVAILABLE, AGE}
    whole = [(int(dict(labels)["rank"]), values) for labels, values in joined.items() if needed <= values.keys()]
    return {
        rank: RankMemory(int(values[HEADROOM]), int(values[AVAILABLE]), values[AGE], int(values.get(RETURNED, 0)))
        for rank, values in sorted(whole, key=lambda pair: -pair[1][AGE])
    }
