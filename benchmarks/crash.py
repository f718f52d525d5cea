"""What a killed rank costs clients with nothing set: a long stream's pause, and another conversation's next turn."""

import argparse
import time
from typing import Any

from benchmarks import boot
from benchmarks.agents.team import ask, longest_gap_s
from benchmarks.architectures.setups import DENSE
from benchmarks.harness import new_folder, publish
from tests.support import standby
from tests.support.crowd import streaming
from tests.support.serve import Served, eventually, prompt_of

PREFIX_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 60_000, 300, 60_000
KILLS = 2
STANDBY_TIMEOUT_S = 150


def through_a_kill(served: Served, kills: int = KILLS) -> dict[str, Any]:
    """Each kill comes once a standby is ready. The stream runs through that one's boot too."""
    conversation = prompt_of(PREFIX_TOKENS + (kills + 1) * TURN_TOKENS, "conversation")
    served.complete(conversation[:PREFIX_TOKENS])
    turn_before_s = ask(served, conversation[: PREFIX_TOKENS + TURN_TOKENS], 1).wait_s
    results = []
    for kill in range(kills):
        result = _kill_beside_a_stream(served, prompt_of(PREFIX_TOKENS, f"stream {kill}"))
        turn = conversation[: PREFIX_TOKENS + (kill + 2) * TURN_TOKENS]
        results.append({**result, "turn_after_s": ask(served, turn, 1).wait_s})
    return {"turn_before_s": turn_before_s, "kills": results, "events": standby.news(served)}


def _kill_beside_a_stream(served: Served, prompt: list[int]) -> dict[str, Any]:
    with streaming(served, prompt, OUTPUT_TOKENS) as pieces:
        eventually(lambda: standby.state(served).get("ready"), STANDBY_TIMEOUT_S, every_s=1)
        boot_gap_s = longest_gap_s([at for at, _ in pieces])
    # A new one, since SGLang computes again all that a stream has put out.
    with streaming(served, prompt, OUTPUT_TOKENS) as pieces:
        time.sleep(1)
        before = served.json("status")
        served.kill_rank()
        time.sleep(0.3)
        pieces_before = len(pieces)
        eventually(lambda: len(pieces) > pieces_before, 600)
    status = served.json("status")
    return {
        "pause_s": longest_gap_s([at for at, _ in pieces]),
        "boot_gap_s": boot_gap_s,
        "standby": before["standby"],
        "kv_tokens": before["kv_tokens"],
        "full_kv_tokens": before["kv_cache"]["boot_tokens"],
        "kept_cache": status["kept_cache"],
        "generation": status["generation"],
        "phases_s": standby.phases_s(served),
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
