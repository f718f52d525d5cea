"""A rank's side of the boot, and its reports afterwards. The same for every engine."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tidegate.adapters import compiling
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.domain.steps import Measurement, Probed, Reach
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.memory import boot_guard
from tidegate.adapters.memory.exhaustion import is_out_of_memory
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.meter import Meter, open_meter
from tidegate.adapters.memory.probe import RunStep, above_rest, clear_finished_frames, measure, release_step_metadata
from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.memory.recorder import Recorder
from tidegate.adapters.memory.settling import settled
from tidegate.adapters.memory.workspace import SetAside
from tidegate.adapters.nans import ladder
from tidegate.adapters.nans.ladder import Remedy
from tidegate.adapters.patching.hooks import Hooks, Need
from tidegate.adapters.patching.misfits import points_to_a_fork
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.patching.survey import Uses, lacks_of
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import (
    Agreement,
    Allowance,
    Asleep,
    Barrier,
    Capabilities,
    Caps,
    Confirmation,
    Failure,
    Go,
    Hello,
    Holding,
    Knobs,
    Lack,
    Loaded,
    Loading,
    Message,
    NanCounts,
    NextStep,
    Offer,
    Parked,
    Probing,
    Proceed,
    Question,
    TakeOver,
    WakeUp,
)
from tidegate.adapters.resizing.rank_cache import RankCache
from tidegate.adapters.weights.kept_weights import KeptWeights

SAMPLE_INTERVAL_S = 0.25
FAILED_ALONE_S = 60

Answer = TypeVar("Answer", bound=Message)


class Rank:
    """An engine's hooks call `hello`, `loading`, `loaded`, `probe`, `offer`, `rehearse` and `confirm`, in that order,
    on every rank. In a launch with no budget they call only `hello`, `loading` and `confirm`."""

    capabilities: Capabilities

    def __init__(self, stack: Stack, number: int, set_logits_budget: Callable[[int], None]) -> None:
        self.number = number
        self.settings = stack.settings
        self._stack = stack
        self._link = stack.connect()
        self.governor: Governor | None = None  # once the boot is over
        self.cache: RankCache | None = None  # once it is allocated, if it can be resized
        self.why_fixed = ""
        self.scratch_set_aside: SetAside = contextlib.nullcontext
        self._set_logits_budget = set_logits_budget
        self._logits_bytes: int | None = None
        self._step_tokens = 0
        self._page_tokens = 1
        self.steps_may_expand = False  # whether this engine's steps are known to be safe in expandable segments
        self._news = threading.Event()
        self.why_not_reusable = ""  # by a later generation, from memory or from disk
        self.kept = KeptCache(self.settings, number, lambda: self.meter, self._news.set)
        self.weights = KeptWeights(self.settings, number, lambda: self.meter, self._news.set)
        self._caps: Caps | None = None
        self._boot_guard = contextlib.ExitStack()  # from the end of a load until the rank has its governor
        self._takes_own_pulse = False
        self.checks_for_nan = False
        self._nans = NanCounts()

    @functools.cached_property
    def meter(self) -> Meter:
        return open_meter(self.settings.device, self.settings.limit_bytes)

    @contextlib.contextmanager
    def reporting_errors(self, during: str = "", lever: Lever | None = Lever.KV) -> Iterator[None]:
        """Tell the controller the real error before the engine's own handling buries it. An error that points to a fork
        is put down to `lever`."""
        try:
            yield
        except Exception as error:
            reading = None
            with contextlib.suppress(Exception):  # the device may be past answering
                reading = self.meter.read() if "meter" in vars(self) else None
            failure = self._stack.failure(self.number, error, during)
            ran_out, misfit = is_out_of_memory(error, reading), lever if points_to_a_fork(error) else None
            failure = dataclasses.replace(failure, precedes_keeping=self.weights.is_untouched)
            with contextlib.suppress(OSError):
                self._link.send(dataclasses.replace(failure, out_of_memory=ran_out, misfit=misfit))
            raise

    def hello(self, needs: Iterable[Need], uses: Uses, hooks: Hooks) -> None:
        """Apply the hooks that fit this build, and that the capabilities have a use for."""
        if not self.settings.checks_answers:
            needs = [need for need in needs if need.adapter != ladder.ADAPTER]
        adapters, problems = self._stack.complete(needs)
        self.checks_for_nan = any(adapter.name == ladder.ADAPTER for adapter in adapters)
        lacks = tuple(Lack(*lack) for lack in lacks_of(problems, uses).items())
        self.capabilities = self._ask(
            Hello(self.number, os.getpid(), self._stack.engine_version, adapters, lacks), Capabilities
        )
        if self.capabilities.standby:
            self.kept.stand_by(self.capabilities.standby)
        self._stack.apply(hooks, self.capabilities.idle_adapters)
        if self.capabilities.budgets:  # a collection precedes each reading, and would walk all imported modules again
            gc.freeze()
        self._takes_own_pulse = "knobs" in problems or "release" in problems  # or it would pass for stuck
        self._logits_bytes = self.capabilities.logits_bytes
        self._use_logits_budget(self._logits_bytes)

    def uses(self, lever: Lever) -> bool:
        return lever in self.capabilities.levers

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Guard the load of one model. In a pipeline, only some ranks load a draft model, so none waits then."""
        with self.reporting_errors(lever=None):
            self.weights.prepare(self.capabilities.floor_bytes)
        if self._caps is None or self.capabilities.budgets:
            self._caps = self._ask(Loading(self.meter.read()), Caps)
            self._cap(self._caps.cap_bytes)
        self._boot_guard.close()
        guard = boot_guard.during_load(self.meter, self._caps.floor_bytes, self._end)
        with self.reporting_errors("loading the weights", lever=None), guard:
            yield
            self.weights.release_unused()
        self._boot_guard.enter_context(boot_guard.after_load(self.meter, self._caps.floor_bytes, self._end))

    def sizable_bytes(self, under_limit_bytes: int = 0) -> int:
        """Return the memory from which an engine may size its cache, if it is to stay so far under a limit."""
        reading, floor_bytes = self.meter.read(), self.capabilities.floor_bytes
        if reading.limit_bytes is not None:
            reading = dataclasses.replace(reading, limit_bytes=reading.limit_bytes - under_limit_bytes)
        return int(
            min(reading.usable_bytes - floor_bytes, (reading.available_bytes - floor_bytes) * self.capabilities.share)
        )

    def loaded(self, chunk_tokens: int) -> Allowance:
        self._step_tokens = chunk_tokens
        self.kept.test_node()
        self._clean_up()
        loaded = Loaded(self.meter.read(), chunk_tokens, self.meter.description, self.kept.held_bytes)
        allowance = self._ask(loaded, Allowance)
        if self.uses(Lever.PROBE) and allowance.stored is None:
            self.kept.start_cold("the probe needs its memory for a new profile")
        self._cap(allowance.cap_bytes)
        self._logits_bytes = allowance.logits_budget_bytes
        self._use_logits_budget(self._logits_bytes)
        return allowance

    def probe(
        self, set_up: Callable[[], RunStep], tear_down: Callable[[], None], reach: Reach, max_requests: int
    ) -> tuple[Probed, int]:
        """Return the steps, and the bytes that `tear_down` freed. That always runs, after half a `set_up` too."""
        started, meter = time.monotonic(), self.meter
        try:
            with self.reporting_errors("the probe's set-up"):
                run = set_up()
            self._expand(True)
            measured, expandable = self._run_shapes(run, reach), meter.expandable
            with_pools_bytes = meter.read().allocated_bytes
            del run
        finally:
            self._expand(False)
            tear_down()
            clear_finished_frames()
            meter.clean_up()
        probed = Probed(measured, max_requests, time.monotonic() - started, measured[0].seconds)
        probed = dataclasses.replace(
            probed,
            decode_tokens=reach.decode_tokens if reach.mixes else 0,
            step_tokens=self._step_tokens,
            expandable=expandable,
        )
        return probed, with_pools_bytes - meter.read().allocated_bytes

    def rehearse(self, run: RunStep, reach: Reach) -> None:
        """Run a few steps on the engine as it will serve. What they take comes back in `Go`."""
        measured = self._run_shapes(run, reach, optional=True)
        if measured and not measured[0].error:
            with self.reporting_errors(f"the probe of {measured[0].shape}"):
                release_step_metadata(self.meter, run, measured)

    def _run_shapes(self, run: RunStep, reach: Reach, optional: bool = False) -> tuple[Measurement, ...]:
        meter, measured, allocated = self.meter, list[Measurement](), list[int]()
        meter.synchronize()
        meter.release()
        self._ask(Barrier(), Proceed)
        while isinstance(answer := self._next_shape(reach, above_rest(measured, allocated)), NextStep):
            shape = answer.shape
            with self.reporting_errors(f"the probe of {shape}"):  # at once: the others wait in a collective
                measured.append(measure(meter, run, shape, above_rest(measured, allocated), optional))
            allocated.append(meter.usage()[1] if meter.knows_live_peak else 0)
        return above_rest(measured, allocated)

    def _next_shape(self, reach: Reach, measured: tuple[Measurement, ...]) -> Message:
        """A shape that no rank could run is left out. If the others still wait for this one in it, the boot is over."""
        question = Probing(self.meter.read(), dataclasses.replace(reach, can_carve=self.meter.can_carve), measured)
        if not (measured and (last := measured[-1]).error):
            return self._link.ask(question)
        failure = Failure(self.number, f"the probe of {last.shape} failed: {last.error}")
        alone = threading.Timer(FAILED_ALONE_S, self._link.send, [failure])
        alone.start()
        try:
            return self._link.ask(question)
        finally:
            alone.cancel()

    def measure(self) -> Reading:
        """Read what stays, once no rank has garbage or a step in flight."""
        self._clean_up()
        return settled(self.meter.read)

    def offer(self, offer: Offer) -> Agreement:
        agreement = self._ask(dataclasses.replace(offer, held_bytes=self.kept.held_bytes), Agreement)
        self._page_tokens = offer.kv.page_tokens
        self.meter.release()
        return agreement

    def confirm(self, kv_tokens: int, context_tokens: int, max_chunk_tokens: int, chunk_alignment_tokens: int) -> Go:
        """Pass the last barrier. Sampling starts only now, since a thread's CUDA call can spoil a graph capture."""
        sizes = (kv_tokens, context_tokens, max_chunk_tokens, chunk_alignment_tokens)
        addresses = self.cache.addresses if self.cache and not self.why_fixed else None
        kept = (self.kept.held_bytes, self.cache.unmapped_bytes if self.cache else 0)
        self.weights.confirm()
        confirmation = Confirmation(self.measure(), *sizes, self.meter.expandable, addresses, self.why_fixed, *kept)
        label = self.kept.label if addresses else None
        go = self._ask(dataclasses.replace(confirmation, label=label, holding=self._holding()), Go)
        self._boot_guard.close()
        if self.cache and self.capabilities.standby:
            self.cache.use_scratch(self.capabilities.standby.scratch_tokens)
        if Lever.RESIZE not in go.levers:
            self.kept.give_up("the cache cannot be resized")
        claim = go.claims[self.number]
        if claim.cap_bytes is not None:
            self.meter.cap(claim.cap_bytes)
        elif self.capabilities.standby:  # its loan no longer binds
            self.meter.cap(sys.maxsize)
        profile = Profile(go.probed, self._page_tokens) if go.probed else None
        self._expand(go.probed is not None and go.probed.expandable)
        record = Recorder(self.settings.steps_path(self.number)).record
        passive = not self.uses(Lever.RELEASE)
        self.governor = Governor(
            self.meter, go.knobs, claim, profile, passive, record=record, scratch_set_aside=self.scratch_set_aside
        )
        if self.cache and Lever.RESIZE in go.levers:
            self.cache.serve(self.governor, self._news.set, go.kv_tokens)
        threading.Thread(target=self._report, args=(self.governor,), name="tidegate-sampler", daemon=True).start()
        return go

    def park(self) -> Knobs:
        """Give a standby's scratch back, and sleep until it takes over. Return its first knobs.

        Call this on every rank, with an empty prefix cache and no request. The caller then has the cache adopted.
        """
        assert self.cache is not None
        self.cache.vacate()
        self.meter.clean_up()
        takeover = self._ask(Parked(self._holding()), TakeOver)
        self.kept.take_over()
        self._ask(Barrier(), Proceed)  # the last generation's ranks are gone
        self.weights.verify()
        self.kept.test_node()
        return takeover.knobs

    def sleep(self, knobs: Knobs) -> Knobs:
        """Give the steps' memory back, and the weights' if the knobs say so. Return the first knobs after the sleep.

        Call this on every rank, with no request, once the cache has shrunk. The caller then has it grow again.
        """
        governor = self.governor
        assert governor is not None and knobs.sleep is not None
        governor.apply(knobs)
        self.meter.synchronize()
        governor.sleep()
        if knobs.sleep.moves_weights and self.weights.can_be_moved:
            governor.move_weights(lambda: self.weights.move_to_host(knobs.floor_bytes))
        awake = self._ask(Asleep(self.weights.are_on_host), WakeUp)
        if self.weights.are_on_host:
            governor.move_weights(self.weights.move_back)
        governor.wake()
        return awake.knobs

    def apply(self, knobs: Knobs, work_waits: bool) -> Knobs:
        """Return the knobs now in force. The controller also sends them to see whether a quiet engine is stuck."""
        assert self.governor is not None
        if not work_waits or self.governor.knobs.hold:
            self.governor.idle_answers += 1
        self.governor.apply(knobs)
        self._use_logits_budget(self.governor.knobs.logits_budget_bytes)
        self._news.set()
        return self.governor.knobs

    def on_nan(self, remedy: Remedy, failed_requests: int, empty_blocks: Sequence[int]) -> None:
        """Do the rank's part of a remedy. Kernels mask by multiplying with zero, so NaN in a free block spreads."""
        if remedy == Remedy.RESTART:
            detail = "No client has got a token from them."
            self._exit(Failure(self.number, ladder.RESTART_CAUSE, detail, wrong_answers=True))
        if self.cache and not self.why_fixed:
            self.cache.zero([0, *empty_blocks])  # block 0 takes the writes of padding
        self._nans = NanCounts(
            self._nans.recomputes + (remedy == Remedy.RECOMPUTE),
            self._nans.flushes + (remedy == Remedy.FLUSH),
            self._nans.failed_requests + failed_requests,
        )
        self._news.set()

    def _holding(self) -> Holding:
        meter = self.meter
        is_shared = self.weights.adopts if self.capabilities.standby else not self.weights.why_not
        shared_bytes = meter.shared_bytes + (meter.weights_bytes if is_shared else 0)
        own_bytes = max(0, meter.usage()[0] - meter.mapped_bytes - shared_bytes)
        return Holding(own_bytes, shared_bytes, self.cache.fixed_bytes if self.cache else 0)

    def _expand(self, wanted: bool) -> None:
        """Only steps get expandable segments. Weights, the cache and graphs, which others may map, never do."""
        if self.steps_may_expand:
            self.meter.use_expandable_segments(wanted)

    def _use_logits_budget(self, size_bytes: int | None) -> None:
        if size_bytes is not None and self._logits_bytes is not None:
            self._set_logits_budget(size_bytes)

    def _cap(self, by_rank: tuple[int | None, ...]) -> None:
        """A standby that needs more than its loan fails its own boot, and no step of the serving ranks."""
        cap_bytes = by_rank[self.number]
        if standby := self.capabilities.standby:
            lent_bytes = standby.loan_bytes + self.weights.adopted_bytes + self.meter.shared_bytes
            cap_bytes = min(lent_bytes, cap_bytes or lent_bytes)
        if cap_bytes is not None:
            self.meter.cap(cap_bytes)

    def _end(self, cause: str) -> None:
        """End the rank at once, from any thread. A loader or a compiler cannot be interrupted, and would take more."""
        self._exit(Failure(self.number, cause, "The rank has ended itself, so that the host stays up.", True))

    def _exit(self, failure: Failure) -> None:
        with contextlib.suppress(OSError):
            self._link.send(failure)
        os._exit(1)

    def _clean_up(self) -> None:
        self.meter.clean_up()
        self.weights.release_unused()
        self._ask(Barrier(), Proceed)

    def _ask(self, question: Question, kind: type[Answer]) -> Answer:
        ask = self._link.ask_patiently if isinstance(question, Hello | Parked | Asleep) else self._link.ask
        answer = ask(question)
        assert isinstance(answer, kind), f"{answer} is no answer to {question}"
        return answer

    def _report(self, governor: Governor) -> None:
        due_at, pulse, learned = 0.0, -1, 0
        while True:
            self._news.clear()
            if due := time.monotonic() >= due_at:  # or else it has new knobs to confirm, and someone is waiting
                due_at = time.monotonic() + SAMPLE_INTERVAL_S
            try:
                if self._takes_own_pulse and not governor.in_prefill:
                    governor.idle_answers += 1
                sample = governor.sample() if due else governor.latest()
                if sample.learned != learned:
                    self._link.send(log := governor.learned())
                    learned = log.version
                still, pulse = sample.pulse == pulse, sample.pulse
                if compiles := still and compiling.in_this_process():
                    governor.compiled = True
                sample = dataclasses.replace(sample, compiling=compiles, nans=self._nans, steps=governor.steps)
                self._link.send(dataclasses.replace(sample, kept=self.kept.state, weights=self.weights.state))
            except ConnectionError:
                return
            except Exception:
                governor.count_fault()
            self._news.wait(max(0, due_at - time.monotonic()))
