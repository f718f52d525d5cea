"""Live knobs and the release after a prefill step."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.hooks import Hooks
from tidegate.adapters.messages import Knobs
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import targets

KNOB_PREFIX = "tidegate_"


def hooks(rank: Rank) -> Hooks:
    def set_state(original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
        # SGLang broadcasts this request with the others, so every rank sees it between the same two steps.
        if f"{KNOB_PREFIX}version" not in recv_req.server_args:
            return original(scheduler, recv_req)
        knobs = Knobs(**{key.removeprefix(KNOB_PREFIX): value for key, value in recv_req.server_args.items()})
        scheduler.chunked_prefill_size = rank.apply(knobs).chunk_tokens
        return targets.SET_STATE_OUTPUT.load()(updated=True)

    def forward(original: Callable[..., Any], runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(runner, forward_batch, *args, **kwargs)
        if forward_batch.forward_mode.is_extend_without_speculative() and not runner.is_draft_worker:
            rank.after_prefill(lambda: _spans(forward_batch))
        return output

    return {targets.SET_STATE: set_state, targets.FORWARD: forward}


def _spans(forward_batch: Any) -> list[tuple[int, int]]:
    return list(zip(forward_batch.extend_prefix_lens_cpu, forward_batch.extend_seq_lens_cpu, strict=True))
