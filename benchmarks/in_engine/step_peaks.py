"""An adapter for either engine that writes each step's shape and peak of allocated memory to STEP_PEAKS.

A step counts from its own start to the next one's, so its sampling is in it.
"""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmarks.peaks import Peaks


def install(module: ModuleType) -> None:
    log = Path(os.environ["STEP_PEAKS"])
    peaks = Peaks()
    running: list[tuple[int, int, int]] = []

    def begin(chunk_tokens: int, prefix_tokens: int) -> None:
        if not log.exists():  # the benchmark makes the file once the boot is over
            return
        _, live_bytes = peaks.take()
        if running:
            with log.open("a") as file:
                print(*running.pop(), live_bytes, file=file)
        running.append((chunk_tokens, prefix_tokens, torch.cuda.memory_allocated()))

    owner, name = (module.Worker, "execute_model") if "vllm" in module.__name__ else (module.ModelRunner, "forward")
    original = getattr(owner, name)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "forward":
            begin(len(args[0].input_ids), sum(args[0].extend_prefix_lens_cpu or ()))
        else:
            computed = [request.num_computed_tokens for request in args[0].scheduled_new_reqs]
            begin(args[0].total_num_scheduled_tokens, sum(computed + args[0].scheduled_cached_reqs.num_computed_tokens))
        return original(self, *args, **kwargs)

    setattr(owner, name, step)
