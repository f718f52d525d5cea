"""What the hooks add to a decode step, and how long `SetKnobs` takes on an idle engine. It needs no GPU.

The first is far below a step's own noise, so the real hooks are timed around a step that does nothing.
"""

import functools
import statistics
import time
import timeit
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import device_config, new_folder, publish
from tests.support.samples import KNOBS
from tests.support.serve import Served
from tidegate.adapters.patching.hooks import Target
from tidegate.adapters.protocol.levers import SCHEDULING
from tidegate.adapters.sglang import steps as sglang_steps
from tidegate.adapters.sglang import targets as sglang
from tidegate.adapters.sglang.pacing import Pacing
from tidegate.adapters.vllm import steps as vllm_steps
from tidegate.adapters.vllm import targets as vllm
from tidegate.adapters.vllm.scheduling import Scheduling
from tidegate.controller.admin import admin_pb2 as pb

REQUESTS = 256
CHANGES = 200


def nothing(*args: Any) -> None:
    pass


def hooked(around: Callable[..., Any]) -> Callable[..., Any]:
    target = Target(__name__, "nothing")
    undo = target.wrap(around)
    wrapped: Callable[..., Any] = target.load()
    undo()
    return wrapped


def decode_step_us() -> dict[str, float]:
    rank: Any = SimpleNamespace(governor=SimpleNamespace(steps=0))
    sglang_hooks = sglang_steps.Steps(rank, None)
    run_batch = hooked(sglang_hooks.hooks()[sglang.RUN_BATCH])
    step_worker = functools.partial(sglang_hooks._step, nothing)
    batch = SimpleNamespace(forward_mode=SimpleNamespace(name="DECODE"))
    idle = SimpleNamespace(page_size=1, waiting_queue=(), chunked_req=None)
    idle.grammar_manager = SimpleNamespace(has_waiting_grammars=bool)
    pacing_hooks = Pacing(idle, SCHEDULING, lambda: KNOBS, float).hooks()
    plan, launch, finish = (
        hooked(pacing_hooks[target]) for target in (sglang.NEW_PREFILL, sglang.RUN_BATCH, sglang.BATCH_RESULT)
    )
    execute, sample = (hooked(vllm_steps.Steps(rank).hooks()[target]) for target in (vllm.EXECUTE, vllm.SAMPLE))
    step = SimpleNamespace(
        finished_req_ids=(),
        scheduled_new_reqs=(),
        scheduled_spec_decode_tokens={},
        total_num_scheduled_tokens=REQUESTS,
        num_scheduled_tokens=dict.fromkeys(range(REQUESTS), 1),
    )
    requests = [SimpleNamespace(is_prefill_chunk=False)] * REQUESTS
    queues = {"running": requests, "waiting": requests, "max_num_active_reqs": REQUESTS}
    methods = dict.fromkeys(("update_from_output", "_handle_blocked_waiting_request"), nothing)
    scheduler = SimpleNamespace(
        schedule=lambda: step, lora_config=None, max_num_scheduled_tokens=2048, **methods, **queues
    )
    schedule = Scheduling(scheduler, KNOBS, levers=SCHEDULING).schedule

    def sglang_step() -> None:
        plan(idle, batch)
        run_batch(None, batch)
        step_worker(batch)
        finish(None, batch, launch(None, batch))

    steps = {
        "sglang": sglang_step,
        "vllm": lambda: (schedule(), execute(None, step), sample(), scheduler.update_from_output(step)),
    }
    return {name: round(min(timeit.repeat(run, number=10_000)) * 100, 2) for name, run in steps.items()}


def set_ms(engine: str) -> dict[str, float]:
    config = device_config(engine, "cpu") | {"parallel": {"tp": 2, "nodes": 2}, "memory": {"kv": "16k tokens"}}
    times = []
    with Served(new_folder("overhead"), config) as served, served.ready().stub() as admin:
        for change in range(CHANGES):
            time.sleep(0.05)
            started = time.perf_counter()
            admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(chunk_tokens=512 << change % 2)))
            times.append((time.perf_counter() - started) * 1000)
    return {"median": round(statistics.median(times), 1), "p99": round(statistics.quantiles(times, n=100)[-1], 1)}


if __name__ == "__main__":
    publish(
        "overhead", {"decode_step_us": decode_step_us(), "set_ms": {name: set_ms(name) for name in ("sglang", "vllm")}}
    )
