"""Keep tokens from NaN logits inside vLLM. Its samplers count NaN, and its scheduler computes those requests anew."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tidegate.adapters.nans import rows
from tidegate.adapters.nans.ladder import CLIENT_MESSAGE, Ladder, Remedy
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.vllm import targets


def server_hooks() -> Hooks:
    return {targets.MAKE_OUTPUT: _make_output}


def count_in_this_rank(stack: Stack) -> None:
    """Setting the variable of this name would also change the key of the compiled kernels' cache."""
    import vllm.envs

    vllm.envs.VLLM_COMPUTE_NANS_IN_LOGITS = True
    hooks: Hooks = {
        **dict.fromkeys(targets.COUNT_NANS, _count),
        targets.RUNNER_SAMPLE: _sample,
        targets.FIRST_RUNNER_SAMPLE: _sample_on_first_runner,
        targets.FIRST_RUNNER_BOOKKEEPING: _keep_books,
        targets.V41_LATE_LAYERS: pass_nan_by_late_layers,
    }
    stack.add({}, hooks)


def check_keys(runner: Any) -> None:
    """Call it once the runner has its final KV cache."""
    if runner.device.type != "cuda":
        return
    from tidegate.adapters.vllm import keys  # it needs Triton

    if hasattr(runner, "block_tables"):  # the first runner has none
        runner.tidegate_keys = keys.KeyCheck(runner)
    elif not Sources.of("vllm").first_problem(targets.FIRST_RUNNER_KEYS):
        runner.tidegate_keys = keys.FirstRunnerKeyCheck(runner, targets.TP_GROUP.call())


def _count(original: Callable[..., Any], logits: Any) -> Any:
    """vLLM's own kernel computes its offsets in 32 bits, which a wide batch with drafts outgrows."""
    return rows.with_nan(logits).int()


def _sample(
    original: Callable[..., Any], runner: Any, hidden_states: Any, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """vLLM counts by row and reports by request, which are not the same once there are drafts."""
    if keys := getattr(runner, "tidegate_keys", None):
        keys.mark(hidden_states, batch)
    result = original(runner, hidden_states, batch, *args, **kwargs)
    output = result[0]
    if output.num_nans is None:
        return result
    logit_bounds = batch.cu_num_logits[: batch.num_reqs + 1]
    if len(output.num_nans) != batch.num_reqs:
        output.num_nans = rows.by_request(output.num_nans > 0, logit_bounds[:-1], output.num_sampled).int()
    if batch.num_tokens > len(batch.logits_indices):
        bounds = batch.query_start_loc[: batch.num_reqs + 1]
        output.num_nans = output.num_nans + _in_prompts(hidden_states, bounds, logit_bounds.diff())
    return result


def pass_nan_by_late_layers(original: Callable[..., Any], layers: Any, hidden_states: Any, *states: Any) -> Any:
    """DeepSeek-V4.1 runs those on a chunk's tail alone, outside any graph, and gives the other rows as zeros."""
    outputs = original(layers, hidden_states, *states)
    if getattr(layers, "replay_batch", None) is not None:
        has_nan = rows.with_nan(hidden_states) | rows.with_nan(states[-1].flatten(1))  # the last is the residual
        outputs[0].flatten(1)[:, 0].masked_fill_(has_nan, float("nan"))
    return outputs


def _in_prompts(hidden_states: Any, bounds: Any, logit_counts: Any) -> Any:
    """Return a flag for each request, from its rows that give no logits."""
    return rows.by_request(rows.all_nan(hidden_states), bounds[:-1], bounds.diff() - logit_counts)


def _sample_on_first_runner(original: Callable[..., Any], runner: Any, logits: Any, drafts: Any) -> Any:
    if logits is None:
        return original(runner, logits, drafts)
    has_nan = rows.with_nan(logits)
    output = original(runner, logits, drafts)
    output.tidegate_logit_counts = 1
    if drafts is not None:
        first_rows = drafts.cu_num_sampled_tokens.roll(1)
        first_rows[:1].zero_()
        has_nan = rows.by_request(has_nan, first_rows, (output.sampled_token_ids >= 0).sum(dim=1))
        output.tidegate_logit_counts = drafts.cu_num_sampled_tokens - first_rows
    keys = getattr(runner, "tidegate_keys", None)
    if keys and (in_keys := keys.find()) is not None:
        has_nan = has_nan | in_keys
    output.tidegate_has_nan = has_nan
    return output


def _keep_books(
    original: Callable[..., Any], runner: Any, step: Any, output: Any, logits: Any, hidden_states: Any, *args: Any
) -> Any:
    """The runner looks at these logits only for NaN, and takes their rows for requests."""
    if (has_nan := getattr(output, "tidegate_has_nan", None)) is not None:
        if step.total_num_scheduled_tokens > len(logits):
            bounds = runner.query_start_loc.gpu[: len(has_nan) + 1]
            has_nan = has_nan | _in_prompts(hidden_states, bounds, output.tidegate_logit_counts)
        logits = has_nan.float().masked_fill(has_nan, float("nan")).unsqueeze(1)
    return original(runner, step, output, logits, hidden_states, *args)


def _make_output(original: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    """In the HTTP server, which would tell the client only of an internal error."""
    if args[3:4] == (CLIENT_MESSAGE,) and state.queue is not None:
        state.queue.put(targets.PASSED_ON_ERROR.load()(targets.GENERATION_ERROR.load()(CLIENT_MESSAGE)))
    return original(state, *args, **kwargs)


class NanCheck:
    """In the scheduler's process, between a step's result and the requests."""

    def __init__(self, core: Any, ladder: Ladder) -> None:
        self._core, self._scheduler, self._ladder = core, core.scheduler, ladder
        self._update = core.scheduler.update_from_output

    def update_from_output(self, step: Any, result: Any) -> Any:
        self._ladder.count_step()
        poisoned = self._poisoned(result)
        if not poisoned:
            return self._update(step, result)
        verdict = self._ladder.climb(poisoned)
        self._drop_blocks(poisoned, everything=verdict.remedy != Remedy.RECOMPUTE)
        for request in poisoned:
            request.drop_stale_output = True  # also for one that has been preempted meanwhile
        failing_ids = [request.request_id for request in verdict.failing]
        self._scheduler.finish_requests(failing_ids, targets.FINISHED_ERROR.load())
        # The call queues up behind the steps in flight, which may still write to these blocks.
        self._core.collective_rpc("tidegate_on_nan", args=(str(verdict.remedy), len(failing_ids), self._empty_blocks()))
        outputs = self._update(step, result)
        for request in verdict.failing:
            reason = request.get_finished_reason()
            error = targets.CORE_OUTPUT.load()(request.request_id, [], finish_reason=reason, stop_reason=CLIENT_MESSAGE)
            outputs.setdefault(request.client_index, targets.CORE_OUTPUTS.load()()).outputs.append(error)
        return outputs

    def _poisoned(self, result: Any) -> list[Any]:
        """Return the requests that have NaN in this step. In mid-prompt, it is in their blocks by now."""
        counts = result.num_nans_in_logits
        if not (counts and any(counts.values())):
            return []
        poisoned = []
        for name in result.req_ids:
            request = self._scheduler.requests.get(name)
            if request is None or request.is_finished() or not counts.get(name):
                continue
            is_dropped_already = request.drop_stale_output and request.num_stale_output_tokens > 0
            if not is_dropped_already:
                poisoned.append(request)
        return poisoned

    def _drop_blocks(self, poisoned: Sequence[Any], everything: bool) -> None:
        """Preempt every request that has one of the blocks in doubt, and only then evict those."""
        scheduler, pool = self._scheduler, self._scheduler.kv_cache_manager.block_pool
        in_doubt = set(range(len(pool.blocks))) if everything else set().union(*map(self._blocks_of, poisoned))
        while sharing := [request for request in scheduler.running if self._blocks_of(request) & in_doubt]:
            for request in reversed(sharing):
                in_doubt |= self._blocks_of(request)
                scheduler.running.remove(request)
                scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
                getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)
        pool.evict_blocks(in_doubt)
        if everything and scheduler.connector is not None:
            scheduler.reset_connector_cache()

    def _blocks_of(self, request: Any) -> set[int]:
        """Block 0 stands in for those that a window has given up, in every request."""
        groups = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
        return {block for group in groups for block in group if block}

    def _empty_blocks(self) -> list[int]:
        blocks = self._scheduler.kv_cache_manager.block_pool.blocks
        return [block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None]
