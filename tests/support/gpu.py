"""What the GPU tests and the benchmarks share: a wide two-layer Llama on either engine, eager."""

import os
import subprocess
from pathlib import Path

from tests.support.models import make_llama
from tidegate.workers.engines import ENGINES, environments

MAX_REQUESTS = 32
# These need none of the engines' optional kernel packages.
ENGINE_ARGS = {
    "sglang": [
        "--sampling-backend=pytorch",
        "--grammar-backend=none",
        "--disable-decode-cuda-graph",
        "--disable-prefill-cuda-graph",
        "--disable-flashinfer-autotune",
        f"--max-running-requests={MAX_REQUESTS}",
    ],
    "vllm": ["--enforce-eager", f"--max-num-seqs={MAX_REQUESTS}"],
}


def engine_python(engine):
    """Take TIDEGATE_SGLANG_PYTHON or TIDEGATE_VLLM_PYTHON, or else the interpreter that `install-engine` built."""
    given = os.environ.get(f"TIDEGATE_{engine.upper()}_PYTHON")
    return str(environments.find_python(ENGINES[engine], "cuda", given, os.environ))


def gpu_config(engine, *engine_args, **config):
    python = engine_python(engine)
    model = make_llama(python, Path(__file__).parents[2] / "build/wide-llama", "wide")
    return {
        "engine": engine,
        "python": python,
        "model": model,
        "engine_args": [*ENGINE_ARGS[engine], *engine_args],
        "prefill": {"max_chunk_tokens": 2048},
        **config,
    }


def ask_gpu(field):
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).strip()
