"""How good is the budget? Under an 8 GiB limit: the predicted transient against the measured one, and the KV size
against the largest with which the stock engine survives the worst case.

The largest cache is found by bisection over boots of the stock engine, which must serve 32 sampled requests at once and
then the longest prompt. The model is a two-layer Llama as wide as an 8B one, and the floor is 0.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.harness import GIB, IN_ENGINE, MIB, ROOT, allocator_cap, new_folder, publish, survives_the_worst
from benchmarks.stock import Stock
from tests.support.gpu import gpu_config
from tests.support.serve import Served, prompt_of
from tidegate.adapters.memory.profile import Profile
from tidegate.controller.budget import reports

LIMIT_BYTES = 8 * GIB
CONTEXT_TOKENS = 65536
CHUNKS = (256, 512, 1024, 2048)
TOKEN_BYTES = 1024  # the model's KV
SEARCH_BYTES = 512 * MIB
BOOTS_AT_ONCE, ROUNDS = 3, 2

SETUPS = {
    "sglang": ("sglang", "--attention-backend=torch_native"),  # its buffers grow with the prefix
    "sglang-triton": ("sglang", "--attention-backend=triton"),
    "vllm": ("vllm", "--no-enable-extensible-kv-cache"),
    "vllm-extensible": ("vllm",),
}
STEP_MODULES = {"sglang": "sglang.srt.model_executor.model_runner", "vllm": "vllm.v1.worker.gpu_worker"}


def measure_tidegate(setup: str, config: dict[str, Any]) -> dict[str, Any]:
    folder = new_folder(setup)
    log = folder / "steps.txt"
    spy = {"file": str(IN_ENGINE / "step_peaks.py"), "module": STEP_MODULES[config["engine"]]}
    memory = {"limit": LIMIT_BYTES, "floor": 0}
    additions = {
        "memory": memory,
        "adapters": [spy],
        "env": config["env"] | {"STEP_PEAKS": str(log), "PYTHONPATH": str(ROOT)},
    }
    with Served(folder, config | additions) as served:
        budget = served.ready().json("budget")
        log.touch()
        for chunk_tokens in CHUNKS:
            served.set(f"chunk_tokens={chunk_tokens}")
            served.complete(prompt_of(CONTEXT_TOKENS - 8, chunk_tokens), 4)
        steps = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
        served.set(f"chunk_tokens={budget['chunk_tokens']}")
        survived = survives_the_worst(served, CONTEXT_TOKENS)
    probed = reports.load(Path(budget["report_path"])).offers[0].probed
    assert probed is not None
    table, idle_bytes = Profile(probed).live, min(before for _, _, before, _ in steps)
    ratios = [
        table.prefill(chunk, prefix, alone=True).bytes / (peak - idle_bytes)
        for chunk, prefix, _, peak in steps
        if chunk in CHUNKS
    ]
    return {
        "probe": budget["probe"],
        "shapes": len(ratios),
        "predicted_over_measured": [round(min(ratios), 3), round(max(ratios), 3)],
        "kv_tokens": budget["kv_tokens"],
        "chunk_tokens": budget["chunk_tokens"],
        "items_mib": {item["name"]: round(item["bytes"] / MIB) for item in budget["ranks"][0]["items"]},
        "survives_the_worst": survived,
    }


def boot_seconds(config: dict[str, Any], probe: bool) -> float:
    """From the start of the weights' loading until it serves."""
    with Served(
        new_folder("boot"), config | {"memory": {"limit": LIMIT_BYTES, "floor": "1GiB", "probe": probe}}
    ) as served:
        events = served.ready().json("events")["events"]
    times = {event["message"].partition(" at ")[0]: datetime.fromisoformat(event["time"]) for event in events}
    return round((times["serving"] - times["loading the weights"]).total_seconds(), 1)


def stock_survives(config: dict[str, Any], kv_tokens: int) -> bool:
    size = f"--kv-cache-memory-bytes={kv_tokens * TOKEN_BYTES}"
    flags = (
        [size, "--gpu-memory-utilization=0.1"] if config["engine"] == "vllm" else [f"--max-total-tokens={kv_tokens}"]
    )
    with Stock(new_folder("stock"), config, *flags) as stock:
        if stock.boots() and survives_the_worst(stock, CONTEXT_TOKENS):
            return True
        assert stock.out_of_memory(), "\n".join(["it failed for another reason:", *stock.process.output()[-30:]])
        return False


def find_largest(config: dict[str, Any], kv_tokens: int) -> list[int]:
    """In MiB above `kv_tokens`: the most that survived and the least that died. Bisection, several cuts at a time."""
    low, high = 0, SEARCH_BYTES
    for _ in range(ROUNDS):
        cuts = [low + (high - low) * n // (BOOTS_AT_ONCE + 1) for n in range(1, BOOTS_AT_ONCE + 1)]
        with ThreadPoolExecutor(BOOTS_AT_ONCE) as pool:
            alive = list(pool.map(lambda extra: stock_survives(config, kv_tokens + extra // TOKEN_BYTES), cuts))
        low = max([low, *(cut for cut, survived in zip(cuts, alive, strict=True) if survived)])
        high = min([high, *(cut for cut in cuts if cut > low)])
    assert high < SEARCH_BYTES, "nothing in the searched range died"
    return [low // MIB, high // MIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup", choices=SETUPS)
    parser.add_argument("--quick", action="store_true", help="one boot: only the prediction")
    options = parser.parse_args()
    config = gpu_config(*SETUPS[options.setup], max_context_tokens=CONTEXT_TOKENS, env=allocator_cap(LIMIT_BYTES))
    result = measure_tidegate(options.setup, config)
    if not options.quick:
        with ThreadPoolExecutor() as pool:  # the kernels are compiled by now, for both alike
            result["boot_s_with_and_without_probe"] = list(pool.map(boot_seconds, [config] * 2, (True, False)))
        result["largest_kv_above_mib"] = find_largest(config, result["kv_tokens"])
    publish(f"budget-{options.setup}", result)


if __name__ == "__main__":
    main()
