"""The engines that are compared: stock, stock with scheduling flags, and Tidegate with nothing set."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.architectures import models
from benchmarks.architectures.setups import DENSE, SETUPS, Setup
from benchmarks.harness import GIB, ROOT, device_config, new_folder
from benchmarks.stock import Stock
from tests.support.serve import Endpoint, Served

STOCK, TIDEGATE = "stock", "tidegate"
CPU_CONTEXT_TOKENS, CPU_KV_TOKENS = 16_000, 1 << 17
GPU_SETUPS = {
    **{
        f"llama-8b-{engine}": Setup(engine, models.llama_8b, setup.args, context_tokens=None, max_requests=None)
        for engine, setup in DENSE.items()
    },
    **{name: SETUPS[name] for name in ("glm-5.2-mtp", "qwen3-next-mtp", "qwen3-next-sglang")},
}
CPU_SETUPS = ("vllm", "sglang")


class Flags(NamedTuple):
    arguments: str
    chunk_tokens: int | None = None


_SHORTEST_FIRST = "--schedule-policy=shortest-prefill-first"
FLAGS = {
    "vllm": {
        "threshold-512": Flags("--long-prefill-token-threshold=512"),
        "threshold-2048": Flags("--long-prefill-token-threshold=2048"),
    },
    "sglang": {
        "interval": Flags(f"{_SHORTEST_FIRST} --prefill-decode-interval=16", 2048),
        "mixed": Flags(f"{_SHORTEST_FIRST} --enable-mixed-chunk", 1024),
    },
}


def config_of(setup: str) -> dict[str, Any]:
    if setup in GPU_SETUPS:
        return GPU_SETUPS[setup].config()
    return device_config(setup, "cpu") | {"max_context_tokens": CPU_CONTEXT_TOKENS}


@contextlib.contextmanager
def booted(config: dict[str, Any], contestant: str) -> Iterator[Endpoint]:
    folder, on_cpu = new_folder(f"agents-{contestant}"), config.get("device") == "cpu"
    if contestant == TIDEGATE:
        with Served(folder, config | ({"memory": {"kv": f"{CPU_KV_TOKENS} tokens"}} if on_cpu else {})) as served:
            yield served.ready()
        return
    flags = Flags("") if contestant == STOCK else FLAGS[config["engine"]][contestant]
    config, arguments = config | {"prefill": {"max_chunk_tokens": flags.chunk_tokens}}, flags.arguments.split()
    if on_cpu and config["engine"] == "sglang":
        config["env"] = {"PYTHONPATH": _site_without_kernels(folder)}
        arguments.append(f"--max-total-tokens={CPU_KV_TOKENS}")
    elif on_cpu:
        arguments.append(f"--kv-cache-memory-bytes={GIB // 4}")
    with Stock(folder, config, *arguments) as stock:
        assert stock.boots(), "\n".join(stock.process.output()[-10:])
        yield stock


def _site_without_kernels(folder: Path) -> str:
    """SGLang's official wheel needs this one adapter to start on a CPU."""
    (package := folder / "site/tidegate").mkdir(parents=True)
    (package / "adapters").symlink_to(ROOT / "adapters")
    script = "from tidegate.adapters.sglang import without_kernels\nwithout_kernels.install()\n"
    (package.parent / "sitecustomize.py").write_text(script)
    return str(package.parent)
