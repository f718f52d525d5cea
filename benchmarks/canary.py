"""How far rounding, and a scrambled layer, move the canary's answers: a real model in transformers, on a CPU.

The sound runs have two attention kernels, each with whole prompts and two sizes of chunk. The emulation of FP8 and INT8
rounds the input of each linear layer, and spares the weights, the routers and the head.
"""

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.harness import publish
from tests.support.models import CHAT_MODEL
from tests.support.scripts import lines_of
from tidegate.controller.boot.canary import PROMPT_NAMES, TOLERANCE, distance, long_tokens
from tidegate.workers.engines import ENGINES, canary, environments

Answers = Sequence[canary.Answer]  # of one run, by prompt


def summarize(pairs: Iterable[tuple[Answers, Answers]]) -> dict[str, object]:
    by_pair = [list(map(distance, first, second)) for first, second in pairs]
    distances = list(map(max, by_pair))
    return {
        "pairs": len(distances),
        "least": min(distances),
        "median": statistics.median(distances),
        "most": max(distances),
        "most_by_prompt": dict(zip(PROMPT_NAMES, map(max, zip(*by_pair, strict=True)), strict=True)),
        "over_the_tolerance": sum(moved > TOLERANCE for moved in distances),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--chunk", type=int, default=64)
    options = parser.parse_args()
    prompts = [canary.SHORT_PROMPT, canary.long_prompt(long_tokens(options.chunk, 1 << 20))]
    asked = json.dumps([options.model, prompts, canary.ANSWER_TOKENS, canary.TOP_TOKENS, options.chunk])
    python = str(environments.find_python(ENGINES["sglang"], "cpu", None, os.environ))
    runs: dict[str, list[Answers]] = {}
    for line in lines_of(python, "benchmarks.in_engine.canary", asked):
        if line.startswith('["'):
            kind, answers = json.loads(line)
            runs.setdefault(kind, []).append(answers)
    reference, scrambled = runs.pop("float32"), runs.pop("a scrambled layer")
    summary = {
        "a scrambled layer, from float32": summarize(itertools.product(reference, scrambled)),
        "bfloat16, from float32": summarize(itertools.product(reference, runs["bfloat16"])),
    }
    for kind, roundings in runs.items():
        summary[f"{kind}, from each other"] = summarize(itertools.combinations(roundings, 2))
    publish(f"canary-{Path(options.model).name}", summary)


if __name__ == "__main__":
    main()
