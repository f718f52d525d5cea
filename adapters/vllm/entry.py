"""How a worker process of vLLM becomes a rank."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tidegate.adapters.access import guard, keys
from tidegate.adapters.nans.ladder import Remedy
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.protocol.settings import rank_number
from tidegate.adapters.protocol.wire import restore
from tidegate.adapters.rank import Rank
from tidegate.adapters.spawning.parent import start_spares
from tidegate.adapters.vllm import activity, builds, children, chunking, logits, nans, resume, targets, weights
from tidegate.adapters.vllm.core import Core
from tidegate.adapters.vllm.disk import limits as disk_limits
from tidegate.adapters.vllm.disk import rank as disk_rank
from tidegate.adapters.vllm.keeping import rank as keeping_rank
from tidegate.adapters.vllm.kv import KvSizing
from tidegate.adapters.vllm.steps import Steps


def arm(stack: Stack) -> None:
    api_keys = keys.of_this_engine(targets.API_KEY_VARIABLE)
    if stack.in_launcher:
        if problem := builds.front_end_problem(os.environ, has_key=bool(api_keys)):
            stack.refuse(problem)
        if stack.settings.disk and (problem := disk_limits.build_problem()):
            stack.refuse(problem)
        keys.pass_to_launcher(api_keys)
        builds.drop_unknown_flags()
        start_spares(children.expected(stack.settings))
    stack.on_import("vllm.envs", functools.partial(_outlast_boot_timeout, stack.settings.answer_timeout_s))
    core = Core(stack.settings)
    entries: Hooks = {targets.INIT_DEVICE: functools.partial(_boot, stack), targets.INIT_CACHES: core.init_caches}
    optional = {**core.knob_hooks(), **(chunking.hooks() if Lever.CHUNKS in stack.settings.levers else {})}
    # Only the Python server keeps a client from passing the scheduler an earlier output of its own making.
    if stack.settings.resumes and not builds.has_rust_front_end(os.environ):
        optional |= resume.hooks(stack.settings.device)
    if stack.settings.checks_answers:
        optional |= nans.server_hooks()
    if stack.settings.disk:
        optional[targets.VERIFY_CONNECTOR] = disk_limits.allow_expandable_segments
    stack.watch(entries, optional)
    stack.add(guard.hooks(api_keys), activity.hooks(stack))


def _outlast_boot_timeout(boot_timeout_s: float, envs: ModuleType) -> None:
    """Tidegate's own timeout says more, so it comes first. As a variable, this would change the key of the compiled
    kernels' cache, and those that the stock engine has compiled would go unused."""
    name = "VLLM_ENGINE_READY_TIMEOUT_S"
    if name not in os.environ:
        vars(envs)[name] = round(boot_timeout_s) + 60


def _boot(stack: Stack, init_device: Callable[..., None], wrapper: Any) -> None:
    worker = wrapper.worker
    # Its own number counts through the stages of one data-parallel group.
    rank = Rank(
        stack, rank_number(stack.settings.grid, builds.dp_rank(worker.vllm_config), 0, worker.rank), logits.set_budget
    )
    sizing = KvSizing(rank, worker)

    def load(load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with rank.loading():
            load_model(*args, **kwargs)
        if charges := getattr(worker, "_external_weight_charges", None):
            rank.meter.shared_bytes = charges.current_bytes

    def confirm(its_kv_tokens: int) -> dict[str, Any]:
        with rank.reporting_errors():
            builds.prepare_cpu_stage(worker)
            if rank.checks_for_nan:
                nans.check_keys(worker.model_runner)
            # vLLM takes a token budget of any size, and aligns a hybrid model's chunks itself.
            ceiling = worker.vllm_config.scheduler_config.max_num_batched_tokens
            go = rank.confirm(sizing.allocated_tokens(its_kv_tokens), worker.model_config.max_model_len, ceiling, 1)
            return dataclasses.asdict(go)

    def apply(knobs: dict[str, Any], work_waits: bool) -> None:
        rank.apply(restore(Knobs, knobs), work_waits)

    def park() -> dict[str, Any]:
        with rank.reporting_errors(lever=None):
            return dataclasses.asdict(rank.park())

    def sleep(knobs: dict[str, Any]) -> dict[str, Any]:
        with rank.reporting_errors(lever=None):
            return dataclasses.asdict(rank.sleep(restore(Knobs, knobs)))

    def resize(method: str, *arguments: object) -> object:
        pause = disk_rank.during_resize(method) if stack.settings.disk else contextlib.nullcontext()
        with rank.reporting_errors(), pause:
            return getattr(rank.cache, method)(*arguments)

    def on_disk(method: str, *arguments: object) -> object:
        with rank.reporting_errors(lever=None):
            return disk_rank.answer(method, *arguments)

    def on_kept(method: str, *arguments: object) -> object:
        with rank.reporting_errors(lever=None):
            return keeping_rank.answer(rank.kept, method, *arguments)

    def on_nan(remedy: str, failed_requests: int, empty_blocks: list[int]) -> None:
        with rank.reporting_errors():
            rank.on_nan(Remedy(remedy), failed_requests, empty_blocks)

    # The scheduler's process calls these by name.
    worker.tidegate_checks_for_nan, worker.tidegate_on_nan = lambda: rank.checks_for_nan, on_nan
    worker.tidegate_confirm, worker.tidegate_apply, worker.tidegate_park = confirm, apply, park
    worker.tidegate_resize, worker.tidegate_blocks_for = resize, sizing.blocks_for
    worker.tidegate_disk, worker.tidegate_kept = on_disk, on_kept
    worker.tidegate_give_up_weights, worker.tidegate_sleep = rank.weights.give_up, sleep
    with rank.reporting_errors():
        rank.hello(targets.NEEDS, targets.USES, {targets.LOAD_MODEL: load, **sizing.hooks(), **Steps(rank).hooks()})
        rank.kept.open(lambda: keeping_rank.problem(rank, worker.vllm_config))
        weights.keep(rank)
        if stack.settings.disk:
            disk_rank.require_support(rank, worker.vllm_config)
        if rank.checks_for_nan:
            nans.count_in_this_rank(stack)
        init_device(wrapper)
