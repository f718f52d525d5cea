"""What Tidegate does around SGLang's steps: live knobs, the size of a prefill batch, and the governor."""

import functools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.memory.admission import chunk_at, for_step, is_held, step_tokens
from tidegate.adapters.memory.profile import DECODING, Span
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol.levers import SCHEDULING, Lever
from tidegate.adapters.protocol.messages import Knobs, decode
from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.resizer import Resizer
from tidegate.adapters.sglang import builds, pacing, pages, targets

KNOBS_KEY = "tidegate:"  # the route takes only numbers as values, so the message travels in a key


class Steps:
    def __init__(self, rank: Rank, scheduler: Any) -> None:
        self._rank, self._scheduler = rank, scheduler
        self._unhook: Callable[[], None] | None = None
        self._governs_batches = False
        self._resizer: Resizer | None = None
        self._is_to_park = False
        self._sleep_knobs: Knobs | None = None  # until the scheduler is idle
        self._withheld_tokens = 0  # of SGLang's own chunk, from the batch that is being filled

    def hooks(self) -> Hooks:
        return {
            targets.SET_STATE: self._set_state,
            targets.CONTINUE_REQUEST: self._continue_request,
            targets.ADD_REQUEST: self._add_request,
            targets.RUN_BATCH: self._run_batch,
        }

    def govern(self, knobs: Knobs) -> None:
        """A step is the whole call to the worker: a draft model and the sampler take memory too. Only a workspace
        must be made inside that call, on its stream; all else can happen around the batch, which every build has."""
        self._use_chunk(knobs)
        if any(map(self._rank.uses, SCHEDULING)):
            pacing.install(self._scheduler, self._rank.capabilities.levers, lambda: self._knobs)
        self._governs_batches = not self._rank.uses(Lever.PROBE)
        if self._governs_batches:
            return
        scheduler = self._scheduler
        worker, name = (
            (scheduler.model_worker, "forward_batch_generation")
            if scheduler.is_generation
            else (scheduler.tp_worker, "forward_batch_embedding")
        )
        setattr(worker, name, functools.partial(self._step, getattr(worker, name)))

    def resize(self, knobs: Knobs, disk: pages.Disk | None, adopt: Callable[[], None]) -> None:
        """A standby calls `adopt` when it takes over."""
        resizer = self._resizer = pages.resizer(self._rank, self._scheduler, knobs, disk)

        def next_batch(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_to_park and scheduler.is_fully_idle():
                self._stand_by(resizer, adopt)
            if self._sleep_knobs and scheduler.is_fully_idle():
                asleep, self._sleep_knobs = self._sleep_knobs, None
                self._use_chunk(self._rank.apply(resizer.sleep(asleep, self._rank.sleep), work_waits=False))
            resizer.step()
            return original(scheduler, *args, **kwargs)

        targets.NEXT_BATCH.wrap(next_batch)

    def _stand_by(self, resizer: Resizer, adopt: Callable[[], None]) -> None:
        """Sleep until this generation takes over. SGLang's own idle loop would spin on a core."""
        self._is_to_park = False
        if not self._scheduler.flush_cache():
            raise RuntimeError("a standby has requests of its own, so it cannot give its scratch cache up")
        knobs = self._rank.park()
        resizer.start_over(knobs)
        adopt()
        resizer.step()
        self._use_chunk(self._rank.apply(knobs, work_waits=False))

    @property
    def _knobs(self) -> Knobs:
        assert self._rank.governor is not None
        return self._rank.governor.knobs

    def _set_state(self, original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
        # SGLang broadcasts this request with the others, so every rank sees it between the same two steps.
        key = next(iter(recv_req.server_args), "")
        if not key.startswith(KNOBS_KEY):
            return original(scheduler, recv_req)
        knobs = decode(key.removeprefix(KNOBS_KEY).encode())
        assert isinstance(knobs, Knobs)
        if knobs.sleep:
            self._sleep_knobs = knobs
            return targets.SET_STATE_OUTPUT.call(updated=True, server_args={})
        self._is_to_park = knobs.parks  # only once this call is answered
        # A load from the disk has its own deadline, and must not pass for a stall.
        is_queued = any(not builds.is_loading(scheduler, request) for request in scheduler.waiting_queue)
        work_waits = bool(is_queued or scheduler.chunked_req) and not builds.is_paused(scheduler)
        if self._resizer:  # first, so that a sample with these knobs says what has come of them
            self._resizer.apply(knobs)
        self._use_chunk(knobs := self._rank.apply(knobs, work_waits))
        # Only during a hold, since decode steps call it too.
        if knobs.hold and self._unhook is None and targets.RETRACT.exists():
            self._unhook = targets.NEW_PREFILL.wrap(self._new_prefill)
        elif self._unhook is not None and not knobs.hold:
            self._unhook()
            self._unhook = None
        return targets.SET_STATE_OUTPUT.call(updated=True, server_args={})

    def _use_chunk(self, knobs: Knobs) -> None:
        if self._rank.uses(Lever.CHUNKS) and self._scheduler.chunked_prefill_size:
            self._scheduler.chunked_prefill_size = knobs.chunk_tokens

    def _new_prefill(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """SGLang admits no one past a paused prompt. So that goes back into the queue if a shorter one could run.
        Its chunks so far stay in the prefix cache."""
        governor = self._rank.governor
        if governor is not None and _blocks_a_shorter_prompt(scheduler, governor.knobs):
            scheduler._retract_batches([])
        return original(scheduler, *args, **kwargs)

    def _continue_request(self, original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        if self._make_room(adder, req, req.prefix_len, 0):
            return original(adder, req, *args, **kwargs)
        return req  # SGLang keeps a request that comes back unscheduled for the next step

    def _add_request(self, original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        """Its hit in the prefix cache is known by now, so its first chunk is sized for that too."""
        if self._resizer and not self._resizer.admits:
            return targets.NOT_NOW.load()
        if self._make_room(adder, req, req.prefix_len + req.host_hit_length, len(req.full_untruncated_fill_ids)):
            verdict = original(adder, req, *args, **kwargs)
            self._refund_rounding(adder, req)
            return verdict
        knobs = for_step(self._knobs, builds.wants_prompt_logprobs(req))
        if is_held(knobs, len(req.full_untruncated_fill_ids)) and not is_held(knobs, 2):
            self._scheduler._drop_unadmitted_match(req)
            return targets.NEXT_REQUEST.load()
        return targets.NOT_NOW.load()

    def _make_room(self, adder: Any, req: Any, prefix_tokens: int, new_prompt_tokens: int) -> bool:
        batch = adder.can_run_list
        if self._rank.governor is None or not self._rank.uses(Lever.HOLDS) or adder.rem_chunk_tokens is None:
            return True
        alone = not (batch or self._scheduler.is_mixed_chunk)  # whoever joins must keep to the limits for company
        knobs = for_step(self._knobs, any(map(builds.wants_prompt_logprobs, (req, *batch))), alone)
        batch_prefix = sum(other.prefix_len for other in batch) if batch else None
        left = step_tokens(knobs, batch_prefix, prefix_tokens, new_prompt_tokens) - sum(
            other.extend_len for other in batch
        )
        if left > 0:
            cut_tokens = max(0, adder.rem_chunk_tokens - left)
            self._withheld_tokens = cut_tokens + (self._withheld_tokens if batch else 0)
            adder.rem_chunk_tokens -= cut_tokens
        return left > 0

    def _refund_rounding(self, adder: Any, req: Any) -> None:
        """SGLang charges whole pages to its chunk, but a step's memory goes by its tokens. A smaller chunk would
        otherwise take only a few short prompts at a time."""
        if self._withheld_tokens and req in adder.can_run_list[-1:]:
            tokens = min(self._withheld_tokens, -req.extend_len % adder.page_size)
            self._withheld_tokens -= tokens
            adder.rem_chunk_tokens += tokens

    def _run_batch(self, original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (governor := self._rank.governor) is not None:  # a warm-up may run batches too
            governor.steps += 1
        if self._governs_batches:
            return self._step(functools.partial(original, scheduler), batch, *args, **kwargs)
        return original(scheduler, batch, *args, **kwargs)

    def _step(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        governor = self._rank.governor
        if governor is None or batch is None or not builds.is_prefill(batch.forward_mode):
            return original(batch, *args, **kwargs)
        governor.before_prefill(lambda: _spans(batch))
        output = original(batch, *args, **kwargs)
        governor.after_prefill()
        return output


def _blocks_a_shorter_prompt(scheduler: Any, knobs: Knobs) -> bool:
    """False too where SGLang would abort the paused request instead of queueing it."""
    paused, queue = scheduler.chunked_req, scheduler.waiting_queue
    if paused is None or paused.inflight_steps or paused.beam_group is not None or not paused.resumable_by_reprefill:
        return False
    if scheduler.max_queued_requests is not None and len(queue) >= scheduler.max_queued_requests:
        return False
    if chunk_at(for_step(knobs, builds.wants_prompt_logprobs(paused), not scheduler.is_mixed_chunk), paused.prefix_len):
        return False
    lengths = ((req, builds.prompt_tokens(req)) for req in queue)
    return any(n > 1 and not is_held(for_step(knobs, builds.wants_prompt_logprobs(req)), n) for req, n in lengths)


def _spans(batch: Any) -> list[Span]:
    """In a mixed batch, the decoding requests come last."""
    prefills = len(batch.reqs) - len(getattr(batch, "decoding_reqs", None) or ())
    return [
        Span(done, new, builds.prompt_tokens(req), builds.wants_prompt_logprobs(req), bool(req.multimodal_inputs))
        if index < prefills
        else DECODING
        for index, (req, done, new) in enumerate(zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True))
    ]
