"""How a process of SGLang becomes a rank."""

import functools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.hooks import Hook
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import steps, targets, without_kernels
from tidegate.adapters.sglang.kv import KvSizing
from tidegate.adapters.stack import Stack


def arm(stack: Stack) -> None:
    if stack.settings.device == "cpu":
        without_kernels.install()
    stack.watch([Hook("boot", targets.SCHEDULER_INIT, functools.partial(_boot, stack))])


def _boot(stack: Stack, init: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    rank = Rank(stack, targets.PARALLEL.resolve()[1]().tp_rank)

    def serve(event_loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with rank.reporting_errors():
            event_loop(*args, **kwargs)

    with rank.reporting_errors():
        rank.hello([Hook("boot", targets.EVENT_LOOP, serve), *KvSizing(rank).hooks(), *steps.hooks(rank)])
        init(scheduler, *args, **kwargs)
        if scheduler.chunked_prefill_size is None:
            raise RuntimeError("SGLang has switched chunked prefill off for this model, and Tidegate needs it")
        alignment = max(scheduler.page_size, scheduler.truncation_align_size or 1)
        knobs = rank.confirm(scheduler.max_total_num_tokens, scheduler.chunked_prefill_size, alignment)
        scheduler.chunked_prefill_size = knobs.chunk_tokens
