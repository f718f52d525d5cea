"""An adapter for SGLang, on its scheduler's module and on its model runner's. It goes by files in FAULT_FOLDER.

`leak` has a process id and a number of bytes: that rank leaks 64 MiB a second, up to so many.
`kernel` has a folder: each rank that boots has PyTorch build a kernel there, which includes its `kernel.h`.
`wedged` has seconds: no request is admitted, and each step takes that long and loses its tokens.
`missing` has every look-up in the prefix cache miss.

Ranks that shape their batches differently would hang. So they read the last two files in the same step, which is the
prefill of FAULT_SWITCH_PROMPT.
"""

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

FOLDER = Path(os.environ["FAULT_FOLDER"])
SWITCH_PROMPT = json.loads(os.environ["FAULT_SWITCH_PROMPT"])
LEAK_BYTES = 64 << 20


def order(name: str) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return (FOLDER / name).read_text()
    return None


def leak_on_order() -> None:
    leaked: list[bytes] = []
    while True:
        pid, most_bytes = map(int, (order("leak") or "0 0").split())
        if pid == os.getpid() and len(leaked) * LEAK_BYTES < most_bytes:
            leaked.append(b"x" * LEAK_BYTES)
        time.sleep(1)


def build_kernel(folder: Path) -> None:
    from torch.utils import cpp_extension

    source = FOLDER / f"kernel-{torch.distributed.get_rank()}.cpp"
    source.write_text('#include "kernel.h"\nint tide() { return 1; }\n')
    (folder / f"rank-{os.getpid()}").touch()
    places = {"build_directory": str(folder), "extra_include_paths": [str(folder)]}
    cpp_extension.load("kernel", [str(source)], is_python_module=False, **places)


def wear_runner(runner: Any) -> None:
    load_model = runner.load_model

    def faulty_load(self: Any, *args: Any, **kwargs: Any) -> None:
        load_model(self, *args, **kwargs)
        threading.Thread(target=leak_on_order, daemon=True).start()
        if folder := order("kernel"):
            build_kernel(Path(folder))

    runner.load_model = faulty_load


def wear_scheduler(module: ModuleType) -> None:
    scheduler = module.Scheduler
    process_result, new_prefill = scheduler.process_batch_result, scheduler.get_new_batch_prefill
    wedged_step_s = 0.0

    def faulty_result(self: Any, batch: Any, result: Any) -> None:
        nonlocal wedged_step_s
        if wedged_step_s:
            if torch.distributed.get_rank() == 0:
                with (FOLDER / "wedged-steps").open("a") as steps:
                    print(self.forward_ct, file=steps)
            time.sleep(wedged_step_s)
            return
        if batch.forward_mode.is_extend() and SWITCH_PROMPT in (list(req.origin_input_ids) for req in batch.reqs):
            wedged_step_s = float(order("wedged") or 0)
            os.environ["SGLANG_RADIX_FORCE_MISS"] = str(order("missing") is not None)
        process_result(self, batch, result)

    def faulty_prefill(self: Any, running_batch: Any) -> Any:
        if wedged_step_s:
            return module.NextBatchPlan(batch_to_run=None, running_batch=running_batch)
        return new_prefill(self, running_batch)

    scheduler.process_batch_result, scheduler.get_new_batch_prefill = faulty_result, faulty_prefill


def install(module: ModuleType) -> None:
    if module.__name__.endswith("scheduler"):
        wear_scheduler(module)
    else:
        wear_runner(module.ModelRunner)
