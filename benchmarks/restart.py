"""A restart with the weights kept, beside one that loads them from the disk. A stream runs through each. On a GPU."""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
import psutil

from benchmarks.architectures import models
from benchmarks.architectures.setups import DENSE
from benchmarks.harness import GIB, IN_ENGINE, MIB, RUNS, new_folder, publish
from tests.support.gpu import engine_python
from tests.support.serve import Served, prompt_of

PROMPT, OUTPUT_TOKENS = prompt_of(500, "restart"), 600


def write_model(layers: int) -> Path:
    folder = Path(models.build(models.llama_8b, RUNS / f"models-{layers}"))
    (folder / "config.json").write_text(json.dumps(models.llama_8b() | {"num_hidden_layers": layers}))
    subprocess.run([engine_python("vllm"), IN_ENGINE / "random_llama.py", folder], check=True)
    return folder


def forget(model: Path) -> None:
    """A real model does not stay in the page cache beside its engine."""
    with (model / "model.safetensors").open("rb") as weights:
        os.fsync(weights)
        os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().pss)
    except psutil.NoSuchProcess:  # a compiler has ended
        return 0


def through_a_crash(served: Served) -> dict[str, Any]:
    client = openai.OpenAI(base_url=f"http://{served.listen}/v1", api_key="none", timeout=400, max_retries=0)
    asked = {"model": served.model, "prompt": PROMPT, "max_tokens": OUTPUT_TOKENS, "temperature": 0}
    served.complete(PROMPT)  # so that both of the next two hit the prefix cache
    expected, rank = served.complete(PROMPT, OUTPUT_TOKENS)["choices"][0]["text"], served.json("status")["ranks"][0]
    kv_tokens = served.json("status")["kv_tokens"]
    pieces, times = [], []
    for event in client.completions.create(**asked, stream=True, extra_body={"ignore_eos": True}):
        pieces.append(event.choices[0].text)
        times.append(time.monotonic())
        if len(pieces) == 20:
            psutil.Process(rank["pid"]).kill()
    words, (budget,) = "".join(pieces).split(), served.json("budget")["ranks"]
    return {
        "pause_s": round(max(now - before for before, now in itertools.pairwise(times)), 1),
        "words": f"{len(words)} of {len(expected.split())}",
        "same_words_at_the_start": len([*itertools.takewhile(bool, map(str.__eq__, words, expected.split()))]),
        "first_words": " ".join(words[:6]),
        "generation": served.json("status")["generation"],
        "budget_mib": {item["name"]: item["bytes"] // MIB for item in budget["items"]},
        "host_mib": sum(map(resident_bytes, served.processes())) // MIB,
        "boot_phases": served.json("status")["boot_phases"],
        "kv_tokens": [kv_tokens, served.json("status")["kv_tokens"]],
        "said": [event["message"] for event in served.json("events")["events"] if event["kind"] == "weights"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--only", action="append", choices=DENSE, help="each engine needs about 37 GiB")
    options = parser.parse_args()
    model = write_model(options.layers)
    weights_bytes = (model / "model.safetensors").stat().st_size
    result: dict[str, Any] = {"weights_mib": weights_bytes // MIB}
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
        pairs = {}
        for engine in options.only or DENSE:
            config = DENSE[engine].config() | {"model": str(model), "max_context_tokens": 4096, "standby": False}
            config["engine_args"].remove("--load-format=dummy")
            memory = {"limit": weights_bytes + 5 * GIB, "floor": GIB}
            pairs[engine] = [
                running.enter_context(
                    Served(new_folder(f"restart-{engine}"), config | {"memory": memory | {"keep_weights": keeps}})
                )
                for keeps in (True, False)
            ]
        for served in itertools.chain(*pairs.values()):
            served.ready()
        for engine, pair in pairs.items():  # one of the two reads the disk
            forget(model)
            result[engine] = dict(zip(("kept", "loaded"), pool.map(through_a_crash, pair), strict=True))
            publish("restart", result, quiet=True)
    publish("restart", result)


if __name__ == "__main__":
    main()
