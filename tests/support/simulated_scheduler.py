"""An emulated engine for the scheduling policy: ranks with clocks of their own, on hardware that is a formula."""

import collections
import dataclasses
import random
from dataclasses import dataclass, field

from tidegate.adapters.protocol.levers import SCHEDULING
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.scheduling.pacer import Pacer
from tidegate.adapters.scheduling.policy import Prompt

SIZES = (8192, 4096, 2048, 1024, 512, 256)
KNOBS = Knobs(2, SIZES[0], 0, 0, 0, 0, prefill_share=0.5, chunk_sizes=SIZES)


@dataclass(frozen=True)
class Hardware:
    decode_s: float
    step_s: float
    token_s: float
    pair_s: float
    wave_rows: int = 1  # attention takes as long for a part of so many
    pads: bool = False  # attention computes the rows of the prefix too
    draft_share: float = 0  # of a prefill step, which runs after its tokens have come back

    def seconds(self, chunks, decodes):
        decoding_s = decodes * self.decode_s / 200
        if not chunks:
            return self.decode_s + decoding_s
        attention_s = sum((new + -new % self.wave_rows) * (done + new / 2) for done, new in chunks) * self.pair_s
        if self.pads:
            attention_s += sum(done * done / 2 for done, _ in chunks) * self.pair_s
        return self.step_s + sum(new for _, new in chunks) * self.token_s + attention_s + decoding_s


FAST = Hardware(0.0045, 0.005, 2.2e-5, 8e-10)  # 100,000 tokens take 6 s
SLOW_ATTENTION = Hardware(0.0045, 0.01, 2.2e-5, 3.9e-9, wave_rows=512)  # and 22 s
SMALL_BOX = Hardware(0.04, 0.06, 4.2e-4, 2e-9)  # 8,192 tokens take 3.5 s


@dataclass(eq=False)
class Request:
    at: float
    tokens: int
    outputs: int = 1
    done: int = 0  # at first, what the prefix cache has
    priority: int = 0
    is_started: bool = False
    launched_outputs: int = 0
    token_times: list[float] = field(default_factory=list)

    @property
    def wait_s(self):
        return self.token_times[0] - self.at

    def prompt(self):
        return Prompt(self, self.done, self.tokens - self.done, self.is_started, self.priority)


@dataclass
class Engine:
    """With `mixes`, requests decode in prefill steps too. With `overlaps`, it plans a step while the last one runs."""

    hardware: Hardware
    knobs: Knobs = KNOBS
    levers: tuple = SCHEDULING
    mixes: bool = False
    overlaps: bool = True
    ranks: int = 1
    cache_tokens: int = 1 << 30
    seed: int = 0
    now: float = 0

    def __post_init__(self):
        self.steps, self._rng, self._busy_until = [], random.Random(self.seed), 0
        self._waiting, self._decoding, self._in_flight = [], [], collections.deque()
        self._broadcasts = [collections.deque() for _ in range(1, self.ranks)]
        self.pacers = [self._pacer(rank) for rank in range(self.ranks)]

    def _pacer(self, rank):
        def agree(figure):
            if rank:
                return self._broadcasts[rank - 1].popleft()
            for inbox in self._broadcasts:
                inbox.append(figure)
            return figure

        rng = random.Random(rank)
        return Pacer(
            self.levers, Request.prompt, agree=agree, clock=lambda: self.now * (1 + rank) + rank * rng.random()
        )

    def serve(self, requests, until=None):
        """Run until they have all ended, or that one has."""
        coming = collections.deque(sorted(requests, key=lambda request: request.at))
        while (coming or self._waiting or self._decoding or self._in_flight) and not (until and until.token_times):
            while coming and coming[0].at <= self.now:
                self._waiting.append(coming.popleft())
            launched = self._launch()
            while len(self._in_flight) > (launched and self.overlaps):
                self._finish()
            if not (launched or self._waiting or self._decoding) and coming:
                self.now = max(self.now, coming[0].at)
            assert len(self.steps) < 200_000, "it makes no progress"

    def _launch(self):
        chunks = self._chunks()
        decoding = self._decoding if self.mixes or not chunks else []
        self.steps.append((list(chunks.values()), len(decoding)))
        if not (chunks or decoding):
            for pacer in self.pacers:
                pacer.refused()
            return False
        seconds = self.hardware.seconds(chunks.values(), len(decoding)) * self._rng.uniform(0.95, 1.05)
        self._busy_until, sampled = max(self.now, self._busy_until) + seconds, list(decoding)
        for request, (_, new) in chunks.items():
            request.done, request.is_started = request.done + new, True
            if request.done == request.tokens:
                self._waiting.remove(request)
                self._decoding.append(request)
                sampled.append(request)
        for pacer in self.pacers:
            pacer.launched(sampled, pacer.clock(), chunks, self.steps[-1][1])
        for request in sampled:
            request.launched_outputs += 1
        self._decoding = [request for request in self._decoding if request.launched_outputs < request.outputs]
        self._in_flight.append((sampled, self._busy_until - bool(chunks) * self.hardware.draft_share * seconds))
        return True

    def _chunks(self):
        if not self._waiting:
            for pacer in self.pacers:
                pacer.rest()
            return {}
        started = [request.prompt() for request in self._waiting if request.is_started]
        queued = [request for request in self._waiting if not request.is_started]
        turn, *others = (pacer.plan(self.knobs, started, queued, bool(self._decoding)) for pacer in self.pacers)
        assert all(other == turn for other in others), "the ranks diverge"
        free_tokens = self.cache_tokens - sum(r.tokens for r in (*self._waiting, *self._decoding) if r.is_started)
        chunks, tokens = {}, turn.tokens
        for request in (prompt.request for prompt in turn.prompts):
            free_tokens -= 0 if request.is_started else request.tokens
            if free_tokens < 0:
                break
            chunks[request] = (request.done, new := min(tokens, request.tokens - request.done))
            tokens -= new
        return chunks

    def _finish(self):
        sampled, ended_at = self._in_flight.popleft()
        self.now = max(self.now, ended_at)
        for request in sampled:
            request.token_times.append(self.now)
        for pacer in self.pacers:
            pacer.finished(sampled)
        assert not any(self._broadcasts), "a rank has missed a collective"


def with_knobs(**values):
    return dataclasses.replace(KNOBS, **values)
