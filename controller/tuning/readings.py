"""The tuner's readings: from the controller's own snapshot, or a Prometheus server that scrapes its metrics."""

import dataclasses
import functools
import http.client
import json
import time
import urllib.parse
from collections.abc import Callable, Iterable, Mapping

from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Snapshot
from tidegate.controller.tuning.policy import RankMemory, Readings
from tidegate.workers.node import network

AVAILABLE, HEADROOM = "tidegate_memory_available_bytes", "tidegate_memory_headroom_bytes"
AGE, KV_TOKENS = "tidegate_sample_age_seconds", "tidegate_kv_tokens"
QUERY_TIMEOUT_S = 2
MAX_ANSWER_BYTES = 16 << 20
PROMETHEUS_STALE_S = 75  # Prometheus scrapes once a minute unless told otherwise

Series = tuple[str, Mapping[str, str], float]  # a name, labels and a value


def reader(board: Board, prometheus_url: str | None) -> Callable[[], Readings]:
    """For one generation."""

    def own() -> Readings:
        return from_snapshot(board.snapshot)

    warn = functools.partial(board.events.add, "warning")
    return Prometheus(prometheus_url, board.snapshot.identity.name, own, warn).read if prometheus_url else own


def from_snapshot(snapshot: Snapshot) -> Readings:
    """The very figures that the metrics show."""
    sizes = snapshot.kv_tokens
    return Readings(
        {
            rank: RankMemory(sample.headroom_bytes, sample.reading.usable_bytes, age_s, sizes.get(rank, 0))
            for rank, (sample, age_s) in snapshot.samples().items()
        }
    )


class Prometheus:
    """While it has no fresh figures for all ranks, the controller's own stand in; but on those nothing rises."""

    def __init__(self, url: str, deployment: str, own: Callable[[], Readings], warn: Callable[[str], None]) -> None:
        self._url, self._own, self._warn = url.rstrip("/"), own, warn
        self._selector = f"{{deployment={json.dumps(deployment)}}}"
        self._started = time.monotonic()
        self._warned = False

    def read(self) -> Readings:
        own, running_s = self._own(), time.monotonic() - self._started
        stale_s = min(PROMETHEUS_STALE_S, running_s)  # older samples are an earlier deployment's
        try:
            readings = Readings(_by_rank(self._series()), "Prometheus", stale_s)
            if set(own.ranks) <= set(readings.fresh):
                self._warned = False
                return readings
            problem = "it has no fresh samples of this deployment; does it scrape metrics.listen?"
            overdue = running_s > PROMETHEUS_STALE_S
        except (OSError, ValueError, LookupError, TypeError, OverflowError, http.client.HTTPException) as error:
            problem, overdue = f"{type(error).__name__}: {error}", True
        if overdue and not self._warned:
            self._warned = True
            self._warn(f"no knob rises until Prometheus at {self._url} answers: {problem}")
        return dataclasses.replace(own, may_rise=False)

    def _series(self) -> Iterable[Series]:
        age = AGE + self._selector
        queries = {name: name + self._selector for name in (HEADROOM, AVAILABLE, KV_TOKENS)}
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
        rank: RankMemory(int(values[HEADROOM]), int(values[AVAILABLE]), values[AGE], int(values.get(KV_TOKENS, 0)))
        for rank, values in sorted(whole, key=lambda pair: -pair[1][AGE])
    }
