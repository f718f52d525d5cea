"""How far rounding, and a scrambled layer, move the canary's answers: a real model in transformers, on a CPU."""

import argparse
import json
import os
import statistics

from benchmarks.harness import publish
from tests.support.models import CHAT_MODEL
from tests.support.scripts import lines_of
from tidegate.controller.boot.canary import TOLERANCE, distance, long_tokens
from tidegate.workers.engines import ENGINES, canary, environments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--chunk", type=int, default=64)
    options = parser.parse_args()
    prompts = [canary.SHORT_PROMPT, canary.long_prompt(long_tokens(options.chunk, 1 << 20))]
    asked = json.dumps([options.model, prompts, canary.ANSWER_TOKENS, canary.TOP_TOKENS])
    python = str(environments.find_python(ENGINES["sglang"], "cpu", None, os.environ))
    (_, reference), *others = (
        json.loads(line) for line in lines_of(python, "benchmarks.in_engine.canary", asked) if line.startswith('["')
    )
    by_kind: dict[str, list[float]] = {}
    for kind, answers in others:
        by_kind.setdefault(kind, []).append(max(map(distance, reference, answers)))
    summary = {
        kind: {
            "runs": len(distances),
            "least": min(distances),
            "median": statistics.median(distances),
            "most": max(distances),
            "over_the_tolerance": sum(moved > TOLERANCE for moved in distances),
        }
        for kind, distances in by_kind.items()
    }
    publish("canary", summary)


if __name__ == "__main__":
    main()
