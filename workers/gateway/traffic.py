"""What clients feel and what each key uses: the figures of one request, and those of the last minute."""

import bisect
import collections
import datetime
import math
import time

from aiohttp import web

from tidegate.adapters.protocol.activity import RECENT_S, Window
from tidegate.adapters.protocol.notes import Usage
from tidegate.workers.gateway.directions import GAP_BUCKETS_S, KeyCounts, KeyView, Latencies
from tidegate.workers.gateway.request_log import RequestLog
from tidegate.workers.gateway.tally import Tally

MAX_FIRST_TOKENS = 1000  # the recent percentiles are of at most so many
LOGGED_PATH_CHARS = 200
SERVED, HUNG_UP, ENGINE_ERROR = "served", "hung_up", "engine_error"


class Traffic:
    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.log = RequestLog(lambda problem: setattr(tally, "problem", problem))
        self.open: set[Account] = set()
        self.by_key: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.first_tokens: collections.deque[tuple[float, float]] = collections.deque(maxlen=MAX_FIRST_TOKENS)
        self.longest_gap_s = 0.0  # since the last view
        self._longest_gaps: collections.deque[tuple[float, float]] = collections.deque()
        self._gaps = Window(RECENT_S, time.monotonic(), (0, 0.0))
        self._keys: Window[dict[str, KeyCounts]] = Window(RECENT_S, time.monotonic(), {})

    def latencies(self, now: float) -> Latencies:
        """A gap that has not ended yet counts too."""
        silent_s = max((now - account.output_at for account in self.open), default=0)
        self._longest_gaps.append((now, max(self.longest_gap_s, silent_s)))
        self.longest_gap_s = 0
        for times in (self._longest_gaps, self.first_tokens):
            while times and times[0][0] < now - RECENT_S:
                times.popleft()
        waits_s = sorted(wait_s for _, wait_s in self.first_tokens)
        all_gaps, all_gaps_s = sum(self.tally.gaps), self.tally.gaps_s
        _, (earlier_gaps, earlier_gaps_s) = self._gaps.start(now, (all_gaps, all_gaps_s))
        gaps = all_gaps - earlier_gaps
        return Latencies(
            first_token_median_s=_percentile(waits_s, 50),
            first_token_p95_s=_percentile(waits_s, 95),
            mean_gap_s=(all_gaps_s - earlier_gaps_s) / gaps if gaps else None,
            longest_gap_s=max(gap_s for _, gap_s in self._longest_gaps) or None,
        )

    def keys(self, now: float) -> tuple[KeyView, ...]:
        running = collections.Counter(account.key_name for account in self.open)
        totals = {name: KeyCounts(**counts) for name, counts in sorted(self.by_key.items())}
        _, earlier = self._keys.start(now, totals)
        return tuple(
            KeyView(name, running[name], counts, counts.since(earlier.get(name, KeyCounts())))
            for name, counts in totals.items()
        )


class Account:
    """The figures of one request. They go into the totals as they become known."""

    def __init__(self, request: web.BaseRequest, key_name: str, traffic: Traffic) -> None:
        self._request, self._traffic, self._tally, self.key_name = request, traffic, traffic.tally, key_name
        self._arrived_at = time.monotonic()
        self.output_at = math.inf  # when its client last got output, if it now waits for more
        self.held_s = 0.0
        self.resumptions = 0
        self.outcome = HUNG_UP  # as it would be if it ended now
        self._first_token_s: float | None = None
        self._longest_gap_s = 0.0
        self._usage = Usage()
        traffic.open.add(self)
        traffic.by_key[key_name]["requests"] += 1

    def count_output(self) -> None:
        """Runs for each write to a stream, from its first text on."""
        now = time.monotonic()
        gap_s, self.output_at = now - self.output_at, now
        if gap_s >= 0:
            tally = self._tally
            tally.gaps[bisect.bisect_left(GAP_BUCKETS_S, gap_s)] += 1
            tally.gaps_s += gap_s
            if gap_s > self._longest_gap_s:
                self._longest_gap_s = gap_s
            if gap_s > self._traffic.longest_gap_s:
                self._traffic.longest_gap_s = gap_s
        elif self._first_token_s is None:
            self._first_token_s = now - self._arrived_at
            self._tally.count_first_token(self._first_token_s)
            self._traffic.first_tokens.append((now, self._first_token_s))

    def excuse_gap(self) -> None:
        """The client does not read, so the time until its next output is no gap."""
        self.output_at = math.inf

    def count_usage(self, usage: Usage) -> None:
        """Takes the request's totals so far. A figure that has not risen changes nothing."""
        highest = Usage(*map(max, self._usage, usage))
        for name, new, old in zip(Usage._fields, highest, self._usage, strict=True):
            self._traffic.by_key[self.key_name][name] += new - old
        self._usage = highest

    def count_engine_error(self, status: str) -> None:
        self.outcome = ENGINE_ERROR
        self._tally.engine_errors_total[status] += 1

    def close(self, status: int | None) -> None:
        """`status` is the one that the client has got."""
        self._traffic.open.discard(self)
        if not self._traffic.log.path:
            return
        seconds = {
            "duration_s": time.monotonic() - self._arrived_at,
            "held_s": self.held_s,
            "first_token_s": self._first_token_s,
            "longest_gap_s": self._longest_gap_s or None,
        }
        line = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "key": self.key_name,
            "client": self._request.remote,
            "method": self._request.method,
            "path": self._request.rel_url.raw_path[:LOGGED_PATH_CHARS],
            "status": status,
            "outcome": self.outcome,
            **{name: value and round(value, 3) for name, value in seconds.items()},
            **(self._usage._asdict() if any(self._usage) else dict.fromkeys(Usage._fields)),
            "resumptions": self.resumptions,
        }
        self._traffic.log.add(line)


def _percentile(ordered: list[float], percent: int) -> float | None:
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else None
