"""What the benchmarks share."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar

from tests.support import vllm_builds
from tests.support.gpu import MAX_REQUESTS, ask_gpu, gpu_config
from tests.support.models import make_llama
from tests.support.serve import Endpoint, prompt_of
from tidegate.workers.engines import ENGINES, environments

MIB = 1 << 20
GIB = 1 << 30
IN_ENGINE = Path(__file__).parent / "in_engine"
ROOT = Path(__file__).parent.parent
RUNS = ROOT / "build/benchmarks"

Value = TypeVar("Value")

# A benchmark that is told to stop must take its engines and its ballast along, or they spoil the next one.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def new_folder(name: str) -> Path:
    """Make a folder for one boot's config, logs and report, which stay there."""
    RUNS.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=RUNS))


def allocator_cap(size_bytes: int) -> dict[str, str]:
    """Variables under which PyTorch runs out of memory at that size."""
    usable_bytes = (int(ask_gpu("memory.total")) - int(ask_gpu("memory.reserved"))) * MIB  # as CUDA counts it
    return {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{size_bytes / usable_bytes:.7f}"}


@contextlib.contextmanager
def gpu_outsider(python: str) -> Iterator[Callable[[str, int], int]]:
    """Yields what gives `outsider.py` a line, and returns its answer."""
    command = [python, str(IN_ENGINE / "outsider.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def tell(verb: str, size_bytes: int) -> int:
            assert process.stdout is not None
            print(verb, size_bytes, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the ballast did not fit"
            return int(answer)

        yield tell


@contextlib.contextmanager
def smaller_gpu(python: str, free_bytes: int) -> Iterator[None]:
    """Another process holds all of the card but that much."""
    with gpu_outsider(python) as outsider:
        outsider("leave", free_bytes)
        yield


@contextlib.contextmanager
def sampling(read: Callable[[], Value]) -> Iterator[list[Value]]:
    """Ten times a second."""
    values = list[Value]()
    over = threading.Event()

    def sample() -> None:
        while not over.wait(0.1):
            values.append(read())

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield values
    finally:
        over.set()


def survives_the_worst(endpoint: Endpoint, context_tokens: int) -> bool:
    """Send the widest batch with the costly kind of sampling, and then the longest prompt."""
    try:
        with ThreadPoolExecutor(MAX_REQUESTS) as pool:
            prompts = [prompt_of(64, seed) for seed in range(MAX_REQUESTS)]
            list(pool.map(lambda prompt: endpoint.complete(prompt, 32, temperature=0.7, top_p=0.9), prompts))
        usage = endpoint.complete(prompt_of(context_tokens - 8, "longest"), 8)["usage"]
    except (OSError, HTTPException):
        return False
    return bool(usage["total_tokens"] == context_tokens)


def device_config(engine: str, device: str, *gpu_args: str) -> dict[str, Any]:
    """Return a config for the wide Llama on a GPU, or the tests' tiny one on a CPU."""
    if device == "cuda":
        return dict(gpu_config(engine, *gpu_args))
    sglang_python = str(environments.find_python(ENGINES["sglang"], "cpu", None, os.environ))
    python = sglang_python if engine == "sglang" else vllm_builds.cpu_python()
    return {
        "engine": engine,
        "device": "cpu",
        "python": python,
        "model": make_llama(sglang_python, RUNS / "tiny-llama"),
    }


def publish(name: str, result: Mapping[str, Any], quiet: bool = False) -> None:
    hardware = {"gpu": ask_gpu("name")} if environments.local_device() == "cuda" else {"cores": os.cpu_count()}
    text = json.dumps({**hardware, **result}, indent=2)
    RUNS.mkdir(parents=True, exist_ok=True)
    (RUNS / f"{name}.json").write_text(text)
    if not quiet:
        print(text)
