"""How each architecture is launched. Graphs, torch.compile and the chunk are the engines' defaults."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.architectures import models
from benchmarks.harness import GIB, IN_ENGINE, RUNS
from tests.support.gpu import MAX_REQUESTS, engine_python

CONTEXT_TOKENS = 131072
OUTPUT_TOKENS = 64  # that the longest prompt leaves of its context
KV_BYTES, KV_TOKENS = 2 * GIB, 2 * CONTEXT_TOKENS  # for vLLM and for SGLang

# Triton's kernels stand in for those of optional packages, and none is compiled before its first use.
_ARGS = {
    "vllm": ["--moe-backend=triton"],
    "sglang": [
        "--moe-runner-backend=triton",
        "--sampling-backend=pytorch",
        "--grammar-backend=none",
        "--disable-flashinfer-autotune",
    ],
}
_REQUESTS_FLAG = {"vllm": "--max-num-seqs", "sglang": "--max-running-requests"}
_ENV = {
    "vllm": {
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    },
    "sglang": {
        "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
        "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
        "SGLANG_DSV4_FP4_EXPERTS": "0",
    },
}
_NO_JIT_WARM_UP = f"--kernel-config={json.dumps({'enable_jit_warmup': False})}"
_MTP = f"--speculative-config={json.dumps({'method': 'mtp', 'num_speculative_tokens': 2})}"


@dataclass(frozen=True)
class Setup:
    engine: str
    architecture: Callable[[], models.Config]
    args: tuple[str, ...]
    context_tokens: int | None = CONTEXT_TOKENS  # None leaves either to the engine
    max_requests: int | None = MAX_REQUESTS

    @property
    def prompt_tokens(self) -> int:
        return (self.context_tokens or CONTEXT_TOKENS) - OUTPUT_TOKENS

    def config(self) -> dict[str, Any]:
        requests = [f"{_REQUESTS_FLAG[self.engine]}={self.max_requests}"] if self.max_requests else []
        return {
            "engine": self.engine,
            "python": engine_python(self.engine),
            "model": models.build(self.architecture, RUNS / "models"),
            "max_context_tokens": self.context_tokens or "auto",
            "engine_args": ["--load-format=dummy", *requests, *_ARGS[self.engine], *self.args],
            "env": {**_ENV[self.engine], "PYTHONPATH": str(IN_ENGINE / "site")},
        }

    @property
    def kv_pin(self) -> int | str:
        return KV_BYTES if self.engine == "vllm" else f"{KV_TOKENS} tokens"

    def stock_kv_args(self, kv_tokens: int = KV_TOKENS) -> list[str]:
        if self.engine == "vllm":
            return [f"--kv-cache-memory-bytes={KV_BYTES}", "--gpu-memory-utilization=0.05"]
        return [f"--max-total-tokens={kv_tokens}", "--mem-fraction-static=0.9"]


SETUPS = {
    "glm-5.2-mtp": Setup("vllm", models.glm_5_2, (_MTP,)),
    "qwen3-next-mtp": Setup("vllm", models.qwen3_next, (_MTP, "--gdn-prefill-backend=triton")),
    "qwen3-next-sglang": Setup(
        "sglang", models.qwen3_next, ("--attention-backend=triton", "--max-mamba-cache-size=192")
    ),
    "deepseek-v4.1-dspark": Setup(
        "sglang",
        models.deepseek_v4_1,
        ("--speculative-algorithm=DSPARK", "--speculative-dspark-block-size=5", "--tool-call-parser=deepseekv32"),
    ),
    # With no JIT warm-up, a chunk size that the boot has not run stops a prompt for most of a minute.
    "deepseek-v4": Setup(
        "vllm",
        models.deepseek_v4,
        ("--kv-cache-dtype=fp8", "--tokenizer-mode=hf", _NO_JIT_WARM_UP),
        context_tokens=200_000 + OUTPUT_TOKENS,
    ),
}
DENSE = {
    "vllm": Setup("vllm", models.narrow_llama, ()),
    "sglang": Setup("sglang", models.narrow_llama, ("--attention-backend=triton",)),
}
