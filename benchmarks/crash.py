"""What a killed rank costs with nothing set: a long stream's pause, another conversation's turn, and a team's hits."""

import argparse
import threading
import time
from typing import Any

from benchmarks import boot
from benchmarks.agents import team
from benchmarks.agents.team import ask, longest_gap_s
from benchmarks.architectures.setups import DENSE, SETUPS
from benchmarks.harness import new_folder, publish
from tests.support import standby
from tests.support.crowd import streaming
from tests.support.serve import Served, eventually, prompt_of

PREFIX_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 60_000, 300, 60_000
KILLS = 2
STANDBY_TIMEOUT_S = 300
IMPORTS_ONLY_LIMIT = "40GiB"  # the 8B Llama's full standby then takes over 4% of the cache
TEAM_LOAD = team.Load(seconds=40)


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
    # A new one, since that one has grown.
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


def team_through_a_kill(served: Served, load: team.Load = TEAM_LOAD, seed: int = 0) -> dict[str, Any]:
    """The team takes the same turns twice. Halfway through the second time, a rank is killed."""
    calm = _team_with_hit_rate(served, load, seed, kills=False)
    eventually(lambda: standby.state(served).get("ready"), STANDBY_TIMEOUT_S, every_s=1)
    killed = _team_with_hit_rate(served, load, seed, kills=True)
    return {"hit_rate_kept": killed["hit_rate"] / calm["hit_rate"], "calm": calm, "killed": killed}


def _team_with_hit_rate(served: Served, load: team.Load, seed: int, kills: bool) -> dict[str, float]:
    """The agents' first prompts do not count, since they would hide a loss."""
    before = {}

    def at_start() -> None:
        before.update(_token_totals(served))
        if kills:
            threading.Timer(load.seconds / 2, served.kill_rank).start()

    first_token = 4 if kills else 3  # so that the second time finds no prefix of the first
    figures = team.run(served, load, seed, lambda tokens: [first_token, *tokens], at_start)
    tokens = {kind: total - before[kind] for kind, total in _token_totals(served).items()}
    return figures | {"hit_rate": tokens["cached"] / tokens["prompt"]}


def _token_totals(served: Served) -> dict[str, float]:
    """The gateway's counters outlast the engine."""
    time.sleep(1)  # for the controller's next look at them
    return {kind: served.total(f"tidegate_key_{kind}_tokens") for kind in ("prompt", "cached")}


def config_for(name: str) -> dict[str, Any]:
    return SETUPS[name].config() if name in SETUPS else boot.config_for(name, "cuda")


def from_imports(config: dict[str, Any]) -> dict[str, Any]:
    """The pause where the memory is too dear for a full standby, beside stock's boot."""
    with Served(new_folder("crash-imports"), config | {"memory": {"limit": IMPORTS_ONLY_LIMIT}}) as served:
        (kill,) = through_a_kill(served.ready(), kills=1)["kills"]
    assert kill["standby"]["why_not_full"], "a full standby has fitted under the limit"
    stock_boot_s = boot.boot_stock(config).seconds
    return kill | {"stock_boot_s": stock_boot_s, "pause_over_stock_boot": kill["pause_s"] / stock_boot_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=[*DENSE, *SETUPS], help="by default, the 8B Llama on both")
    parser.add_argument("--imports-only", action="store_true", help="time a standby that has only done its imports")
    options = parser.parse_args()
    results = {}
    for name in options.only or DENSE:
        if options.imports_only:
            results[name] = from_imports(config_for(name))
            continue
        with Served(new_folder("crash"), config_for(name)) as served:
            results[name] = through_a_kill(served.ready())
            results[name]["team"] = team_through_a_kill(served)
    publish("crash-imports" if options.imports_only else "crash", results)


if __name__ == "__main__":
    main()
