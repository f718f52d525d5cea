"""How a worker process of vLLM becomes a rank."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.protocol.wire import restore
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import chunking, logits, targets
from tidegate.adapters.vllm.core import Core
from tidegate.adapters.vllm.kv import KvSizing
from tidegate.adapters.vllm.steps import Steps


def arm(stack: Stack) -> None:
    entries: Hooks = {targets.INIT_DEVICE: functools.partial(_boot, stack), **Core(stack.settings).hooks()}
    stack.watch(entries, chunking.hooks() if Lever.CHUNKS in stack.settings.levers else {})


def _boot(stack: Stack, init_device: Callable[..., None], wrapper: Any) -> None:
    worker = wrapper.worker
    rank = Rank(stack, worker.rank, logits.set_budget)
    sizing = KvSizing(rank, worker)

    def load(load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with rank.loading():
            load_model(*args, **kwargs)

    def confirm() -> dict[str, Any]:
        with rank.reporting_errors():
            # vLLM takes a token budget of any size, and aligns a hybrid model's chunks itself.
            ceiling = worker.vllm_config.scheduler_config.max_num_batched_tokens
            return dataclasses.asdict(
                rank.confirm(sizing.allocated_tokens(), worker.model_config.max_model_len, ceiling, 1)
            )

    def apply(knobs: dict[str, Any], work_waits: bool) -> None:
        rank.apply(restore(Knobs, knobs), work_waits)

    worker.tidegate_confirm, worker.tidegate_apply = confirm, apply  # the scheduler's process calls these by name
    with rank.reporting_errors():
        rank.hello(targets.NEEDS, {targets.LOAD_MODEL: load, **sizing.hooks(), **Steps(rank).hooks()})
        init_device(wrapper)
