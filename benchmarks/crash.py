"""What a killed rank costs clients with nothing set: a long stream's pause, and another conversation's next turn."""

import argparse
import time
from typing import Any

from benchmarks import boot
from benchmarks.agents.team import ask, longest_gap_s
from benchmarks.architectures.setups import DENSE
from benchmarks.harness import new_folder, publish
from tests.support.crowd import streaming
from tests.support.serve import Served, eventually, prompt_of

PREFIX_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 60_000, 300, 20_000


def through_a_kill(served: Served) -> dict[str, Any]:
    conversation = prompt_of(PREFIX_TOKENS + 2 * TURN_TOKENS, "conversation")
    served.complete(conversation[:PREFIX_TOKENS])
    turn_before_s = ask(served, conversation[:-TURN_TOKENS], 1).wait_s
    eventually(lambda: (served.json("status")["standby"] or {}).get("ready"), 120)
    with streaming(served, prompt_of(PREFIX_TOKENS, "stream"), OUTPUT_TOKENS) as pieces:
        time.sleep(1)
        served.kill_rank()
        time.sleep(1)
        pieces_before = len(pieces)
        eventually(lambda: len(pieces) > pieces_before, 600)
    status = served.json("status")
    return {
        "pause_s": longest_gap_s([at for at, _ in pieces]),
        "turn_before_s": turn_before_s,
        "turn_after_s": ask(served, conversation, 1).wait_s,
        "kept_cache": status["kept_cache"],
        "kv_tokens": status["kv_tokens"],
        "generation": status["generation"],
        "phases_s": {phase["name"]: round(phase["seconds"], 1) for phase in status["boot_phases"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=DENSE)
    results = {}
    for engine in parser.parse_args().only or DENSE:
        config = boot.config_for(engine, "cuda")
        with Served(new_folder("crash"), config) as served:
            results[engine] = through_a_kill(served.ready())
        results[engine]["stock_boot_s"] = boot.boot_stock(config).seconds
    publish("crash", results)


if __name__ == "__main__":
    main()
