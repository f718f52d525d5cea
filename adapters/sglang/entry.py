"""How a process of SGLang becomes a rank."""

import functools
import os
from collections.abc import Callable
from typing import Any

from tidegate.adapters.access import guard, keys
from tidegate.adapters.nans import ladder
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.keeping import Adoption
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.settings import rank_number
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import (
    activity,
    builds,
    ceiling,
    children,
    knob_route,
    nans,
    reserving,
    resume,
    targets,
    weights,
    without_kernels,
)
from tidegate.adapters.sglang.chunk_check import TailCheck
from tidegate.adapters.sglang.detokenizer import Detokenizer
from tidegate.adapters.sglang.disk import tier
from tidegate.adapters.sglang.indexer.adapter import StreamingIndexer
from tidegate.adapters.sglang.keeping import adoption, limits
from tidegate.adapters.sglang.keeping.publisher import Publisher
from tidegate.adapters.sglang.kv import KvSizing
from tidegate.adapters.sglang.logits import LogitsBudget
from tidegate.adapters.sglang.pages import Pages
from tidegate.adapters.sglang.scratch import Scratch
from tidegate.adapters.sglang.steps import Steps
from tidegate.adapters.spawning.parent import start_spares


def arm(stack: Stack) -> None:
    if stack.settings.device == "cpu":
        without_kernels.install()
    api_keys = keys.of_this_engine(None)
    if stack.in_launcher:
        if problem := builds.front_end_problem(os.environ):
            stack.refuse(problem)
        keys.pass_to_launcher(api_keys)
        builds.pass_admin_key()
        start_spares(children.expected(stack.settings))
    logits = LogitsBudget()
    indexer, scratch = StreamingIndexer(logits), Scratch()
    entries: Hooks = {targets.SCHEDULER_INIT: functools.partial(_boot, stack, logits, indexer, scratch)}
    optional = {**logits.hooks(), **indexer.hooks(), **scratch.hooks(), **Detokenizer(stack).hooks()}
    optional |= resume.hooks(stack.settings.device) if stack.settings.resumes else {}
    stack.watch(entries, optional | ({targets.LAUNCH: _advertise_context} if Lever.KV in stack.settings.levers else {}))
    admin_key = os.environ.get(targets.ADMIN_KEY_VARIABLE)
    if api_keys and admin_key:  # SGLang's own check says which routes it opens
        api_keys += (admin_key,)
    stack.add(guard.hooks(api_keys), knob_route.hooks())


def _boot(
    stack: Stack,
    logits: LogitsBudget,
    indexer: StreamingIndexer,
    scratch: Scratch,
    init: Callable[..., None],
    scheduler: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    rank = Rank(stack, rank_number(stack.settings.grid, *builds.place(init, scheduler, *args, **kwargs)), logits.set)

    def serve(event_loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with rank.reporting_errors():
            event_loop(*args, **kwargs)

    def load(load_model: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        with rank.loading():  # once more for a draft model
            load_model(runner, *args, **kwargs)
        rank.meter.shared_bytes += getattr(runner, "preloaded_weights_bytes", 0)

    steps = Steps(rank, scheduler)
    server_args = args[0] if args else kwargs["server_args"]
    can_check = nans.can_check(stack, server_args)
    needs = tuple(need for need in targets.NEEDS if can_check or need.adapter != ladder.ADAPTER)
    with rank.reporting_errors():
        rank.hello(
            indexer.admit(needs, stack.settings.device == "cuda" and Lever.LOGITS in stack.settings.levers),
            targets.USES,
            {targets.EVENT_LOOP: serve, targets.LOAD_MODEL: load, **KvSizing(rank, logits).hooks(), **steps.hooks()},
        )
        rank.kept.open(lambda: limits.launch_problem(rank))
        weights.keep(rank)
        if stack.settings.disk:
            tier.require_support(tier.launch_problem(rank))
        if rank.uses(Lever.CEILING):
            ceiling.install(rank, server_args)
        tail_check = TailCheck()
        if rank.checks_for_nan:
            stack.add({}, tail_check.hooks())
        init(scheduler, *args, **kwargs)
        chunk_tokens, alignment = scheduler.chunked_prefill_size, builds.chunk_alignment_tokens(scheduler)
        whole_tokens = max(scheduler.max_req_len, alignment)  # where chunked prefill is off
        if rank.cache:
            rank.why_fixed = rank.why_fixed or reserving.why_fixed(scheduler)
        rank.scratch_set_aside = scratch.set_aside
        go = rank.confirm(
            scheduler.max_total_num_tokens, scheduler.max_req_len, chunk_tokens or whole_tokens, alignment
        )
        publisher = None
        if Lever.RESIZE in go.levers and not stack.settings.keep.why_not:
            publisher = adoption.adopt(rank.kept, scheduler)
        rank.kept.require_memory()
        for target, around in (publisher.hooks() if publisher else {}).items():
            target.wrap(around)
        if disk := tier.prepare(rank, scheduler) if stack.settings.disk else None:
            disk.install()
        if disk and not go.is_standby:
            disk.open()
        steps.govern(go.knobs)
        activity.report(stack, rank.number, scheduler)

        def adopt_in_takeover() -> None:
            if publisher:
                adoption.adopt(rank.kept, scheduler, publisher)
            else:
                rank.kept.adopt([], [], [], Adoption())
            if disk:
                disk.open()

        if Lever.RESIZE in go.levers:
            steps.resize(go.knobs, disk, adopt_in_takeover)
        if rank.checks_for_nan:
            pages = Pages(scheduler, rank.meter.synchronize) if Lever.RESIZE in go.levers else None
            check = nans.NanCheck(rank, scheduler, pages, tail_check, functools.partial(_on_nan, publisher, disk))
            for target, around in check.hooks().items():
                target.wrap(around)
        if rank.uses(Lever.KV):  # the HTTP server takes both limits from the scheduler once this returns
            scheduler.max_req_input_len -= scheduler.max_req_len - go.context_tokens
            scheduler.max_req_len = go.context_tokens


def _on_nan(publisher: Publisher | None, disk: tier.DiskTier | None, requests: list[Any]) -> None:
    if publisher:
        publisher.on_nan()
    if disk:
        disk.on_nan(requests)


def _advertise_context(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In the launcher: /v1/models reports the model's length, whatever the schedulers accept."""
    started = launch(*args, **kwargs)
    if getattr(tokenizer_manager := started[0], "max_req_len", None):  # there is none on the other nodes
        tokenizer_manager.model_config.context_len = tokenizer_manager.max_req_len
    return started
