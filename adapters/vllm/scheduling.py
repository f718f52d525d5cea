"""Size each of vLLM's steps by the prefixes in it, through the scheduler's token budget and its cap on admissions."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tidegate.adapters.domain.steps import LEAST_PREFILL_TOKENS, Gap
from tidegate.adapters.memory.admission import chunk_at, for_step, is_held, mixed_step, step_tokens
from tidegate.adapters.protocol.levers import SCHEDULING, Levers
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.resizing.resizer import Resizer
from tidegate.adapters.vllm import builds
from tidegate.adapters.vllm.disk.tier import DiskTier
from tidegate.adapters.vllm.pacing import Pacing

_QUEUES = (
    "kv_holding_waiting",
    "skipped_waiting",
    "waiting",
    "async_kv_waiting",
)  # in the order in which it takes from them
MAX_ADMISSIONS_WITH_GAP = 16  # each needs a lookup
ROOMY_USAGE = 0.8  # of the KV cache; above it, a watermark may keep a request out
MAX_LOOKUPS = 8  # in the prefix cache, for one step


class Scheduling:
    """Stands in for one scheduler's `schedule`. The chunk counts prefill alone, so it never slows decoding."""

    def __init__(
        self,
        scheduler: Any,
        knobs: Knobs,
        resizer: Resizer | None = None,
        levers: Levers = (),
        disk: DiskTier | None = None,
    ) -> None:
        self._disk = disk
        self.knobs = knobs
        self._resizer = resizer
        self._scheduler = scheduler
        self._schedule: Callable[..., Any] = scheduler.schedule
        self._ceiling_tokens: int = scheduler.max_num_scheduled_tokens  # less than the launch value with speculation
        self._cap = "max_num_active_reqs" if hasattr(scheduler, "max_num_active_reqs") else "max_num_running_reqs"
        self._queues = [getattr(scheduler, name) for name in _QUEUES if hasattr(scheduler, name)]
        self._prefilling = False
        self.pacing = Pacing(scheduler, levers, disk) if set(levers) & set(SCHEDULING) else None
        # It passes over a request that is not ready, and the next must not slip in unplanned.
        self._planned: set[str] = set()
        self._in_step = False
        builds.admit_only(scheduler, lambda request: request.request_id in self._planned, lambda: self._in_step)
        self._whole_tokens = 0  # of an image in this step that cannot be split
        self._advanced = False  # whether a prefill has got tokens in this step
        if getattr(scheduler, "need_mamba_block_aligned_split", False):
            self._split: Callable[..., int] = scheduler._mamba_block_aligned_split
            scheduler._mamba_block_aligned_split = self._split_at_blocks

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduler, resizer = self._scheduler, self._resizer
        prompts_wait = self._prefilling or any(self._queues)
        if resizer:
            resizer.step()
        if not prompts_wait:
            if self.pacing:
                self.pacing.pacer.rest()
            return self._schedule(*args, **kwargs)
        most_requests = getattr(scheduler, self._cap)
        free_slots = most_requests - len(scheduler.running)
        started = [request for request in scheduler.running if request.is_prefill_chunk] if self._prefilling else []
        tokens, continued, planned = self._plan(started, free_slots)
        paused = [request for request in started if request not in continued]
        for request in paused:  # it stays in `running`, where it keeps its slot and its LoRA
            request.next_decode_eligible_step = scheduler.current_step + 2
        if tokens < self._ceiling_tokens or self.knobs.gap or self.knobs.split or self._whole_tokens:
            decode_tokens = sum(map(self._decode_tokens, scheduler.running))
            # Decoding goes first, or a prefill would take its part. An image that needs nearly all of a step does.
            crowded_out = self._whole_tokens > max(0, self._ceiling_tokens - decode_tokens)
            scheduler.running.sort(key=lambda request: request.is_prefill_chunk != crowded_out)
            tokens = min(tokens + decode_tokens, self._ceiling_tokens)
            going_on = [r.num_tokens - r.num_computed_tokens for r in continued]
            # A hit that is not known counts as none.
            new = (r.num_tokens - self._cached_tokens(r) or r.num_tokens for r in planned)
            count, tokens = mixed_step(self.knobs, tokens, decode_tokens, itertools.chain(going_on, new))
            planned = planned if count is None else planned[: max(0, count - len(going_on))]
            if (gap := self.knobs.gap) and self._may_end_in(gap, tokens, decode_tokens, continued, planned):
                tokens = max(min(tokens, gap.low_tokens), decode_tokens + LEAST_PREFILL_TOKENS)
        self._planned = {request.request_id for request in planned}
        scheduler.max_num_scheduled_tokens, self._advanced = min(tokens, self._ceiling_tokens), False
        setattr(scheduler, self._cap, min(most_requests, len(scheduler.running) + len(self._planned)))
        self._in_step = True
        try:
            step = self._schedule(*args, **kwargs)
        finally:
            self._in_step = False
            setattr(scheduler, self._cap, most_requests)
            scheduler.max_num_scheduled_tokens = self._ceiling_tokens
            if self._prefilling or self._planned:
                self._prefilling = any(request.is_prefill_chunk for request in scheduler.running)
        if self.pacing:
            self.pacing.launched(step, (*continued, *planned))
        return step

    def _plan(self, started: list[Any], free_slots: int) -> tuple[int, list[Any], list[Any]]:
        """Return the chunk, the started prompts that go on in this step, and the requests that may be admitted."""
        knobs, alone = self.knobs, len(self._scheduler.running) + sum(map(len, self._queues)) == 1
        queued = self._admissible() if free_slots > 0 else ()
        waiting: Iterable[Any] = self._within_loras(request for request in queued if not self._is_held(request))
        if self.pacing:
            started = [request for request in started if self._may_go_on(request, alone)]
            tokens, started, waiting = self.pacing.choose(knobs, started, waiting)
            knobs = dataclasses.replace(knobs, chunk_tokens=tokens)
        most_admissions = min(free_slots, MAX_ADMISSIONS_WITH_GAP) if knobs.gap else free_slots
        return self._fit(knobs, started, itertools.islice(waiting, max(0, most_admissions)), alone)

    def _admissible(self) -> Iterable[Any]:
        """A shrink keeps new requests out. It also waits for those that already hold blocks, so they must go on."""
        if self._resizer is None or self._resizer.admits:
            return itertools.chain(*self._queues)
        return builds.restoring(self._scheduler)

    def _fit(
        self, step_knobs: Knobs, started: list[Any], waiting: Iterable[Any], alone: bool
    ) -> tuple[int, list[Any], list[Any]]:
        """Cut a plan down to what the memory allows."""
        tokens, prefix, continued, logprobs, image_tokens = step_knobs.chunk_tokens, None, [], False, 0
        for request in started:
            wants, done = logprobs or wants_prompt_logprobs(request.sampling_params), request.num_computed_tokens
            if limit := step_tokens(for_step(step_knobs, wants, alone), prefix, done):
                image_tokens = self._image_tokens(request, done, done + limit) if prefix is None else image_tokens
                tokens, prefix, logprobs = min(tokens, limit), (prefix or 0) + done, wants
                continued.append(request)
        planned: list[Any] = []
        lookups = 0
        for request in waiting:
            wants = logprobs or wants_prompt_logprobs(request.sampling_params)
            knobs, hit = for_step(step_knobs, wants, alone), request.num_tokens - 1  # at worst
            limit = step_tokens(knobs, prefix, hit, request.num_tokens)
            if limit < tokens and (lookups := lookups + 1) <= MAX_LOOKUPS:
                # It may also hit what the requests before it compute in this very step.
                hit = min(hit, self._cached_tokens(request) + (0 if prefix is None else tokens))
                limit = step_tokens(knobs, prefix, hit, request.num_tokens)
            if not limit or (prefix is not None and limit < tokens):
                break
            image_tokens = self._image_tokens(request, 0, request.num_tokens) if prefix is None else image_tokens
            tokens, prefix, logprobs = min(tokens, limit), (prefix or 0) + hit, wants
            planned.append(request)
        self._whole_tokens = image_tokens
        return max(tokens, image_tokens), continued, planned

    def _may_end_in(self, gap: Gap, tokens: int, decode_tokens: int, continued: list[Any], planned: list[Any]) -> bool:
        """Whether the step can come to a size in the gap, whichever of the planned requests are admitted."""
        if tokens < gap.high_tokens:
            return True
        certain = decode_tokens + sum(r.num_tokens - r.num_computed_tokens for r in continued)
        if certain >= gap.high_tokens or certain + sum(r.num_tokens for r in planned) <= gap.low_tokens:
            return False
        totals = itertools.accumulate(self._certain_tokens(continued, planned, tokens))
        if any(certain + total >= gap.high_tokens for total in totals):
            return False
        if gap.cut(certain) != certain:
            return True
        small: list[int] = []
        for request in planned:
            new_tokens = request.num_tokens - (hit := self._cached_tokens(request))
            # After a small one, it may hit what that computes. With a connector, its hit is not known at all.
            if new_tokens - sum(small) + certain < gap.high_tokens:
                small.append(request.num_tokens if hit == request.num_tokens else new_tokens)
        return certain + sum(small) > gap.low_tokens

    def _certain_tokens(self, continued: list[Any], planned: list[Any], tokens: int) -> Iterator[int]:
        """Yield the least that each planned request adds to the step, for as long as it is surely admitted."""
        in_step = {block for request in continued for block in request.block_hashes}
        for request in itertools.takewhile(lambda request: self._surely_admitted(request, tokens), planned):
            shared_blocks = sum(block in in_step for block in request.block_hashes)
            hit_tokens = max(self._cached_tokens(request), shared_blocks * self._scheduler.block_size)
            yield max(0, request.num_tokens - hit_tokens)
            in_step.update(request.block_hashes)

    def _surely_admitted(self, request: Any, tokens: int) -> bool:
        """It waits for nothing but its turn, and the cache has twice the room that it and the running ones need."""
        scheduler = self._scheduler
        if request.status.name != "WAITING" or getattr(scheduler, "cache_aware_window", 0):
            return False
        if self._disk is not None:  # it may start a load instead
            return False
        blocks = (request.num_tokens + tokens) // scheduler.cache_config.block_size + len(scheduler.running) + 2
        free_blocks: int = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        roomy = free_blocks >= 2 * blocks * len(scheduler.kv_cache_config.kv_cache_groups)
        return bool(roomy and scheduler.kv_cache_manager.usage < ROOMY_USAGE)

    def _within_loras(self, waiting: Iterator[Any]) -> Iterator[Any]:
        """The scheduler counts only those of the requests that run in a step, and would not see a paused one's."""
        if (config := self._scheduler.lora_config) is None:
            yield from waiting
            return
        loras = {request.lora_request.lora_int_id for request in self._scheduler.running if request.lora_request}
        for request in waiting:
            if len(wanted := loras | {lora.lora_int_id for lora in [request.lora_request] if lora}) <= config.max_loras:
                loras = wanted
                yield request

    def _may_go_on(self, request: Any, alone: bool) -> bool:
        knobs = for_step(self.knobs, wants_prompt_logprobs(request.sampling_params), alone)
        return chunk_at(knobs, request.num_computed_tokens) > 0

    def _is_held(self, request: Any) -> bool:
        return is_held(for_step(self.knobs, wants_prompt_logprobs(request.sampling_params)), request.num_tokens)

    def _cached_tokens(self, request: Any) -> int:
        """All of them, where a connector may have more than the prefix cache."""
        scheduler = self._scheduler
        if scheduler.connector is not None and self._disk is None:  # a load from the disk has a step of its own
            return int(request.num_tokens)
        if request.num_computed_tokens or not scheduler.cache_config.enable_prefix_caching:
            return int(request.num_computed_tokens)
        return builds.local_hit_tokens(scheduler, request)

    def _decode_tokens(self, request: Any) -> int:
        if request.is_prefill_chunk or self._scheduler.current_step + 1 < request.next_decode_eligible_step:
            return 0
        return int(request.num_tokens_with_spec + request.num_output_placeholders - request.num_computed_tokens)

    def _image_tokens(self, request: Any, start: int, end: int) -> int:
        """The step that the largest input between those positions needs, if the scheduler may not split it."""
        if not (request.has_encoder_inputs and self._scheduler.scheduler_config.disable_chunked_mm_input):
            return 0
        places = (feature.mm_position for feature in request.mm_features)
        sizes = [place.length for place in places if place.offset < end and place.offset + place.length > start]
        return int(max(sizes) + getattr(self._scheduler, "num_prefill_lookahead", 0)) if sizes else 0

    def _split_at_blocks(self, request: Any, *args: Any, **kwargs: Any) -> int:
        """A hybrid's chunk waits for room for a whole block if the step's budget has it. Decodes may never leave it."""
        tokens = self._split(request, *args, **kwargs)
        if not self._advanced and (request.is_prefill_chunk or request.request_id in self._planned):
            if not tokens:
                scheduler = self._scheduler
                budget_tokens, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
                tokens = self._split(request, *args, **kwargs)
                scheduler.max_num_scheduled_tokens = budget_tokens
            self._advanced = tokens > 0
        return tokens


def wants_prompt_logprobs(sampling: Any) -> bool:
    return any(getattr(sampling, name, None) is not None for name in ("prompt_logprobs", "prompt_logprob_token_ids"))
