"""Where SGLang's builds differ in what Tidegate reads and sets. The symbols that they have or lack are in `targets`."""

import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.sglang import targets

_PLACES = ("dp_rank", "pp_rank", "tp_rank")


def pass_admin_key() -> None:
    """Add the admin key to the launcher's command line, before it is read.

    Older builds take the key only as a flag, which this way shows in no process list.
    """
    sources = Sources.of("sglang")
    key = os.environ.get(targets.ADMIN_KEY_VARIABLE)
    if key and sources.exists(targets.ADMIN_AUTH) and not sources.exists(targets.ADMIN_KEY_FROM_ENV):
        sys.argv.append(f"--admin-api-key={key}")


def front_end_problem(env: Mapping[str, str]) -> str | None:
    if env.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y"):
        return (
            "SGLANG_RUST_SERVER clashes with Tidegate: it sends its knobs, checks keys and resumes streams in "
            "SGLang's Python server; unset the variable"
        )
    return None


def place(init: Callable[..., None], *args: Any, **kwargs: Any) -> tuple[int, int, int]:
    """Return the DP rank, stage and TP rank of a scheduler that is about to be made. Older ones get them passed."""
    given = inspect.signature(init).bind(*args, **kwargs).arguments
    if "tp_rank" not in given:
        parallel = targets.PARALLEL.load()()
        given = {name: getattr(parallel, name) for name in _PLACES}
    dp_rank, stage, tp_rank = (given.get(name) or 0 for name in _PLACES)
    return dp_rank, stage, tp_rank


def set_argument(server_args: Any, **values: object) -> None:
    """Newer builds read their settings from a context, and keep the arguments as they were given."""
    if targets.SCHEDULE.exists():
        targets.CONTEXT.load()().override("tidegate", **values)
    else:
        vars(server_args).update(values)


def is_prefill(mode: Any) -> bool:
    return mode.name in ("EXTEND", "MIXED", "SPLIT_PREFILL", "DLLM_EXTEND")


def prompt_tokens(request: Any) -> int:
    """Count the prompt with the output so far, which a retracted request computes again."""
    return len(request.origin_input_ids) + len(request.output_ids)


def wants_prompt_logprobs(request: Any) -> bool:
    return bool(request.return_logprob and 0 <= request.logprob_start_len < len(request.origin_input_ids) - 1)


def forgets_penalties(sampling: Mapping[str, Any]) -> bool:
    """Tell whether a prefill would lose the penalties: older builds count a request's output from nothing."""
    neutral = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_new_tokens": 0}
    return any(sampling.get(name) not in (None, value) for name, value in neutral.items()) and _has_older_penalties()


@functools.cache
def _has_older_penalties() -> bool:
    return Sources.of("sglang").exists(targets.OLDER_PENALTIES)


def is_paused(scheduler: Any) -> bool:
    state = getattr(scheduler, "pause_state", None)
    return bool(getattr(state, "paused", False) or getattr(scheduler, "_engine_paused", False))


def is_loading(scheduler: Any, request: Any) -> bool:
    """Tell whether a waiting request's prefix is on its way from the disk."""
    linker = getattr(scheduler.tree_cache, "linker", None)
    return linker is not None and request.cache_request_handle in getattr(linker, "prefetches", ())


def first_unfinished_step(scheduler: Any) -> float:
    return float(min((step.batch.forward_iter for step in scheduler.inflight_steps), default=math.inf))


def on_all_ranks(scheduler: Any, answer: Any) -> list[Any]:
    """Return every rank's answer. They all must call this at the same point."""
    import torch

    answers = [answer] * scheduler.tp_group.world_size
    if len(answers) > 1:
        torch.distributed.all_gather_object(answers, answer, group=scheduler.tp_cpu_group)
    return answers


def chunk_alignment_tokens(scheduler: Any) -> int:
    state_grid = targets.STATE_GRID.load()(scheduler.tree_cache) if targets.STATE_GRID.exists() else 1
    return int(max(scheduler.page_size, getattr(scheduler, "truncation_align_size", None) or 1, state_grid))


def prefix_tokens(request: Any) -> int:
    """Return what a request that is between two chunks has computed."""
    return int(request.prefix_len) if hasattr(request, "prefix_len") else len(request.prefix_indices)
