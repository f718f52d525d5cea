"""Keep tokens from NaN logits inside SGLang: its scheduler passes over such a row, and computes the request anew."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from tidegate.adapters.nans import rows
from tidegate.adapters.nans.ladder import CLIENT_MESSAGE, Ladder, Remedy
from tidegate.adapters.patching.hooks import AdapterError, Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.chunk_check import TailCheck, finishes_every_row, pass_nan_to_last_rows
from tidegate.adapters.sglang.pages import Pages

STEPS_IN_FLIGHT = 4  # more than SGLang ever has


def can_check(stack: Stack, server_args: Any) -> bool:
    _, stages, _ = stack.settings.grid  # only the last sees the logits
    speculation = str(getattr(server_args, "speculative_algorithm", None)).upper()
    has_megakernel = getattr(server_args, "enable_nvidia_megakernel", False)
    samples_by_itself = speculation == "UNO" or (speculation == "DFLASH" and has_megakernel)
    is_disaggregated = getattr(server_args, "disaggregation_mode", "null") != "null"
    return stages == 1 and not (samples_by_itself or is_disaggregated or getattr(server_args, "dllm_algorithm", None))


@contextlib.contextmanager
def ignoring() -> Iterator[None]:
    """Let made-up steps sample whatever their logits are. It is the canary that judges a boot's answers."""

    def sample(original: Callable[..., Any], owner: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        _take_nan_out(output)
        return original(owner, output, *args, **kwargs)

    with contextlib.ExitStack() as undoing:
        for target in (targets.SAMPLE, targets.BEFORE_VERIFY):
            with contextlib.suppress(AdapterError):  # an older build lacks it
                undoing.callback(target.wrap(sample))
        yield


class _Flags(NamedTuple):
    step: int
    by_request: Any  # on the host
    copied: Any  # an event, or None on a CPU


class NanCheck:
    """Every rank has a scheduler, and all see the same logits, so they take the same remedy before the same step."""

    def __init__(
        self, rank: Rank, scheduler: Any, pages: Pages | None, tail: TailCheck, on_nan: Callable[[list[Any]], None]
    ) -> None:
        """Without `pages`, single prefixes cannot be evicted, and the first remedy is a flush too."""
        self._rank, self._scheduler, self._pages = rank, scheduler, pages
        runner = scheduler.tp_worker.model_runner
        self._tail = tail if tail.applies_to(runner) else None
        self._keys = None
        if hides_nan(runner):
            from tidegate.adapters.sglang.keys import KeyCheck  # it needs Triton

            self._keys = KeyCheck(scheduler)
        self._on_nan = on_nan  # also for a request that has been aborted, and gets no remedy
        self._ladder = Ladder(rank.settings.follows_wrong_answers)
        self._flags: collections.deque[_Flags] = collections.deque(maxlen=STEPS_IN_FLIGHT)
        self._verified_rows: Any = None
        self._poisoned: list[Any] = []
        self._scheduled: Any = None

    def hooks(self) -> Hooks:
        runner = self._scheduler.tp_worker.model_runner
        return {
            **({targets.FORWARD: self._forward} if self._keys or self._tail else {}),
            **({targets.LAST_ROWS: pass_nan_to_last_rows} if finishes_every_row(runner) else {}),
            targets.SAMPLE: self._sample,
            targets.BEFORE_VERIFY: self._before_verify,
            targets.AFTER_VERIFY: self._after_verify,
            targets.ROWS_TO_COMMIT: self._rows_to_commit,
            targets.NEXT_BATCH: self._next_batch,
        }

    def _forward(self, original: Callable[..., Any], runner: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(runner, step, *args, **kwargs)
        logits = getattr(output.logits_output, "next_token_logits", None)
        if logits is None or not logits.numel() or runner.is_draft_worker:
            return output
        if self._keys:
            self._keys.mark(logits, step, self._scheduled)
        if self._tail:
            self._tail.mark(logits, step, self._scheduler.attn_tp_group)
        return output

    def _sample(self, original: Callable[..., Any], runner: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        if not runner.is_draft_worker and (has_nan := _take_nan_out(output)) is not None:
            self._keep(has_nan)
        return original(runner, output, *args, **kwargs)

    def _before_verify(self, original: Callable[..., Any], step: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        self._verified_rows = _take_nan_out(output)
        return original(step, output, *args, **kwargs)

    def _after_verify(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only the rows on the accepted path count, since the others may be padding with any content."""
        accept = original(*args, **kwargs)
        has_nan, self._verified_rows = self._verified_rows, None
        if has_nan is not None:
            path = accept.accept_rows().clamp(0, len(has_nan) - 1)
            self._keep((has_nan[path] & accept.accept_mask()).any(dim=1))
        return accept

    def _keep(self, by_request: Any) -> None:
        import torch

        on_host, copied = by_request.to("cpu", non_blocking=True), None
        if by_request.is_cuda:
            copied = torch.cuda.Event()
            copied.record()
        self._flags.append(_Flags(self._scheduler.forward_ct, on_host, copied))

    def _rows_to_commit(self, original: Callable[..., list[bool]], processor: Any, batch: Any) -> list[bool]:
        """SGLang waits for the step's tokens right here, and the flags have been copied before them."""
        commits = original(processor, batch)
        for flags in [flags for flags in self._flags if flags.step == batch.forward_iter]:
            if flags.copied is not None:
                flags.copied.synchronize()
            if any(by_request := flags.by_request.tolist()):
                self._on_nan(list(itertools.compress(batch.reqs, by_request)))
                for request, has_nan, is_committed in zip(batch.reqs, by_request, commits, strict=False):
                    if has_nan and is_committed and request not in self._poisoned:
                        self._poisoned.append(request)
        if not self._poisoned:
            return commits
        return [commit and request not in self._poisoned for request, commit in zip(batch.reqs, commits, strict=True)]

    def _next_batch(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._poisoned:
            self._recover()
            plan = original(scheduler, running_batch=scheduler.running_batch, last_batch=None)
        else:
            plan = original(scheduler, *args, **kwargs)
        self._scheduled = plan.batch_to_run
        if self._scheduled is not None:
            self._ladder.count_step()
        return plan

    def _recover(self) -> None:
        """Retract all requests, as a pause does. The sound ones find their prompts in the prefix cache again."""
        scheduler = self._scheduler
        while scheduler.inflight_steps:
            step = scheduler.inflight_steps.popleft()
            scheduler.process_batch_result(step.batch, step.result)
        poisoned = [request for request in self._poisoned if request.kv.holds_kv]  # others have been aborted
        self._poisoned = []
        verdict = self._ladder.climb(poisoned) if poisoned else None
        pages = self._pages
        branches = {pages.branch_of(request.last_node) for request in poisoned} if pages else set()
        failing = [*verdict.failing] if verdict else []
        failing += [request for request in poisoned if request not in failing and not _can_go_on(request)]
        for request in failing:
            reason = targets.ABORT_REASON.load()(CLIENT_MESSAGE, HTTPStatus.INTERNAL_SERVER_ERROR)
            scheduler.request_retirer.abort(request, reason=reason, finished_reason=reason.to_json())
        self._retract_all(poisoned)
        remedy = verdict.remedy if verdict else Remedy.RECOMPUTE
        if pages and remedy == Remedy.RECOMPUTE:
            pages.evict_branches(branches)
        else:
            scheduler.pause_state.pause()  # or the requests that wait would keep it from flushing
            scheduler.flush_cache(empty_cache=False)
            scheduler.pause_state.resume()
        self._rank.on_nan(remedy, len(failing), pages.free_blocks() if pages else [])

    def _retract_all(self, poisoned: list[Any]) -> None:
        scheduler = self._scheduler
        scheduler._retract_batches([(scheduler.running_batch, scheduler.last_batch)])
        scheduler.last_batch = None
        for request in poisoned:
            if request.kv.holds_kv:  # it has left the batch, since that token was to be its last
                scheduler.request_retirer.retract(request, evict_for_req_count=0, offload_kv=False)
                scheduler._add_request_to_queue(request)


def _can_go_on(request: Any) -> bool:
    return bool(request.resumable_by_reprefill) and request.beam_group is None


def hides_nan(runner: Any) -> bool:
    return bool({"fa3", "fa4"} & {runner.prefill_attention_backend_str, runner.decode_attention_backend_str})


def _take_nan_out(output: Any) -> Any:
    """Return a flag for each row, or None if there are no logits. On NaN, a sampler would end the rank."""
    logits, layout = output.next_token_logits, getattr(output, "next_token_logits_layout", None)
    if logits is None or not logits.numel():
        return None
    has_nan = rows.with_nan(logits)
    logits.nan_to_num_(nan=0, posinf=math.inf, neginf=-math.inf)
    if layout is not None and layout.kind == "vocab":  # each rank has a part of the vocabulary
        return layout.process_group().all_reduce(has_nan.float()) > 0
    return has_nan
