"""An adapter for vLLM's worker and scheduler modules. It runs each prompt under the baseline in POLICY_FOLDER/policy,
from an empty cache, and keeps that prompt's peaks in POLICY_FOLDER/peaks. An empty policy leaves it to Tidegate."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmarks.baselines import Baseline
from benchmarks.peaks import Peaks

FOLDER = Path(os.environ["POLICY_FOLDER"])


def policy() -> Baseline | None:
    fields = json.loads((FOLDER / "policy").read_text())
    return Baseline(**fields) if fields else None


def install(module: ModuleType) -> None:
    if hasattr(module, "Scheduler"):
        size_chunks(module.Scheduler)
    else:
        measure_steps(module.Worker)


def size_chunks(scheduler: Any) -> None:
    schedule = scheduler.schedule

    def sized(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (FOLDER / "policy").exists() and (baseline := policy()):
            self.max_num_scheduled_tokens = baseline.chunk_at(
                self.running[0].num_computed_tokens if self.running else 0
            )
        return schedule(self, *args, **kwargs)

    scheduler.schedule = sized


def measure_steps(worker: Any) -> None:
    """A prompt of two tokens is the signal to write the peaks and start over."""
    execute = worker.execute_model
    sample = worker.sample_tokens
    peaks = Peaks()
    state: dict[str, Any] = {"baseline": None, "resting": 0, "idle": 0, "done": 0}

    def restart() -> None:
        reserved, live = peaks.take()
        result = {"reserved": reserved - state["resting"], "live": live - state["idle"]}
        if baseline := policy():
            baseline.start()
        else:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        peaks.take()
        state.update(
            baseline=baseline, resting=torch.cuda.memory_reserved(), idle=torch.cuda.memory_allocated(), done=0
        )
        (FOLDER / "peaks").write_text(json.dumps(result | {"resting": state["resting"]}))

    def measured_execute(self: Any, scheduler_output: Any) -> Any:
        tokens = scheduler_output.total_num_scheduled_tokens
        if tokens == 2 and scheduler_output.scheduled_new_reqs and (FOLDER / "policy").exists():
            restart()
        else:
            state["done"] += tokens
        return execute(self, scheduler_output)

    def measured_sample(self: Any, *args: Any) -> Any:
        output = sample(self, *args)
        if state["baseline"]:
            state["baseline"].after_chunk(state["done"])
        return output

    worker.execute_model = measured_execute
    worker.sample_tokens = measured_sample
