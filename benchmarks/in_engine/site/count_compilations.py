"""Write a line to COMPILATIONS for each kernel that a vLLM worker compiles once its warm-up is over.

vLLM's own monitor sees them, for Triton, TileLang and CuTeDSL. It reports a kernel's first use in a process, so the
count does not depend on which engine has filled the cache on disk.
"""

import importlib
import os
from pathlib import Path
from typing import Any

from after_import import after_import


def record(*, backend: str, fn_name: str, **_: object) -> None:
    with Path(os.environ["COMPILATIONS"]).open("a") as file:
        print(backend, fn_name, file=file)


def activate(worker: Any) -> None:
    """vLLM would leave the monitor off together with its JIT warm-up."""
    monitor: Any = importlib.import_module("vllm.utils.jit_monitor")
    monitor._handle_jit_event = record
    monitor.activate()
    Path(os.environ["COMPILATIONS"]).touch()


def install(module: Any) -> None:
    module.Worker._maybe_activate_jit_monitor = activate


after_import("vllm.v1.worker.gpu_worker", install)
