"""The real probe, budget, governor, and tuning loop around a modelled GPU, on a clock of its own."""

import dataclasses

from tests.support.allocator import ModelGpu, prefill_step
from tests.support.samples import GIB, board, hello, run_probe
from tidegate.adapters.domain.cache import KvCost
from tidegate.adapters.memory import probe
from tidegate.adapters.memory.admission import for_step, step_tokens
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.profile import Profile, Span
from tidegate.adapters.protocol.levers import MODES
from tidegate.adapters.protocol.messages import Capabilities, Confirmation, Offer
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.claims import claims
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.state.checkpoint import Booted, History
from tidegate.controller.state.profiles import KeptProfile, Profiles
from tidegate.controller.state.snapshot import Engine
from tidegate.controller.tuning.cache_control import CacheControl
from tidegate.controller.tuning.control import KnobControl
from tidegate.controller.tuning.learning import Learning
from tidegate.controller.tuning.loop import TuningLoop
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.rule import RankMemory, Readings
from tidegate.controller.tuning.settings import TuningSettings
from tidegate.workers.spec import WorkerView

TOKEN_BYTES = 32768


class Simulation:
    """It also stands in for the group of workers."""

    generation = 1

    def __init__(
        self,
        context_tokens=131072,
        total_gib=24,
        floor_gib=2,
        min_chunk_tokens=None,
        mode="manage",
        pins=None,
        probed=None,
        served=(),
        logprobs_bytes=0,
        expandable=False,
        has_indexer=True,
        run_step=prefill_step,
        kv=None,
        fraction=None,
    ):
        """`probed` stands in for the probe's result. Prompt logprobs take `logprobs_bytes` for each token."""
        self.now, self.floor, self.cell_bytes, self.renewals = 0.0, floor_gib * GIB, 4, 0
        self._logprobs_bytes, self.run_step = logprobs_bytes, run_step
        gpu = self.gpu = ModelGpu(int(total_gib * GIB), expandable)
        gpu.memory.malloc(4 * GIB)

        def measure(shape, earlier):
            return probe.measure(gpu, lambda r: self._run(r.chunk_tokens, r.prefix_tokens, r.logprobs), shape, earlier)

        probed = probed or run_probe(measure, context_tokens, gpu, self.floor, logprobs=bool(logprobs_bytes))
        probed = dataclasses.replace(probed, served=served)
        offers = {0: Offer(gpu.read(), 4 * GIB, KvCost(TOKEN_BYTES, 0, 16), context_tokens, probed)}
        request = BudgetRequest(self.floor, kv, context_tokens, 2048, min_chunk_tokens, fraction=fraction)
        self.budget = agree(offers, request)
        gpu.memory.malloc(self.budget.kv_tokens * TOKEN_BYTES)
        self.resting = gpu.memory.reserved

        settings = TuningSettings(2 * GIB, min_chunk_tokens, has_indexer)
        hellos, self.board, self.profiles = {0: hello(0)}, board(), Profiles()
        self.board.post(state="ready", history=History("cuda", self.generation), engine=Engine(hellos))
        confirmed = {0: self.confirmation(offers)}
        self.profiles.keep("simulated", KeptProfile(probed, None, 0))
        self.booted = Booted(
            hellos,
            offers,
            confirmed,
            self.budget,
            2 * GIB,
            context_tokens,
            None,
            "",
            "simulated",
            Capabilities(mode, MODES[mode], floor_bytes=self.floor),
        )
        cache = CacheControl(self.booted) if confirmed[0].addresses else None
        learning = self.learning = Learning(settings, self.booted, self.profiles, cache)
        self.control = KnobControl(
            settings, self.booted.capabilities, learning.plan(), pins or Pins(), self.board.events, cache
        )
        self.loop = TuningLoop(self.board, self, learning, self.control, spawn=lambda work: work())
        (claim,) = claims({0: gpu.read()}, self.floor)
        profile, passive = Profile(probed, 16), mode == "observe"
        self.governor = Governor(gpu, self.control.knobs, claim, profile, passive, lambda: self.now)
        self.serve()
        self.tick()

    def confirmation(self, offers):
        return Confirmation(self.gpu.read(), self.budget.kv_tokens, offers[0].model_context_tokens, 2048, 16)

    def serve(self):
        """The boot is over."""

    @property
    def knobs(self):
        return self.governor.knobs

    def pin(self, pin, unpin):
        answer = self.loop.submit(pin, unpin)
        self.loop.work_off()
        return answer.result(0)

    def steps(self):
        return self.governor.learned().steps

    def deliver(self, knobs, timeout_s):
        self.governor.apply(knobs)
        return self._views()

    def renew_hold(self):
        self.renewals += 1

    def tick(self, seconds=0.5, may_rise=True):
        for _ in range(round(seconds / 0.5)):
            self.now += 0.5
            self.board.record(self._views())
            returned_bytes = self.sample.cache.returned_bytes if self.sample.cache else 0
            memory = RankMemory(self.sample.headroom_bytes, self.sample.reading.usable_bytes, 0, returned_bytes)
            self.loop.tick(Readings({0: memory}, may_rise=may_rise), self.now)

    def step(self, prefix_tokens, prompt_tokens, first=False, logprobs=False):
        """Returns the chunk that it ran, or 0 if it is held."""
        allowed = step_tokens(for_step(self.knobs, logprobs), None, prefix_tokens, prompt_tokens if first else 0)
        if chunk := min(allowed, prompt_tokens - prefix_tokens):
            self.governor.before_prefill(lambda: [Span(prefix_tokens, chunk, prompt_tokens, logprobs)])
            self._run(chunk, prefix_tokens, logprobs)
            self.governor.after_prefill()
        return chunk

    def prefill(self, prompt_tokens, cached_tokens=0, logprobs=False):
        chunks = []
        while (done := cached_tokens + sum(chunks)) < prompt_tokens:
            chunks.append(self.step(done, prompt_tokens, not chunks, logprobs))
            assert chunks[-1], "it is held"
        return chunks

    def events(self):
        return [event.message for event in self.board.events.all()]

    def _run(self, chunk, prefix, logprobs):
        memory = self.gpu.memory
        scores = memory.malloc(chunk * self._logprobs_bytes) if logprobs else None
        self.run_step(memory.malloc, memory.free, chunk, prefix, self.cell_bytes)
        if scores:
            memory.free(scores)

    def _views(self):
        self.sample = self.governor.sample()
        return [WorkerView({}, {0: (self.sample, 0)}, (), True, self.generation)]
