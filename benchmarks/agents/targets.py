"""Compare Tidegate's figures with those of the other contestants in the same run."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.agents.contestants import STOCK, TIDEGATE

Figures = Mapping[str, float]
MOST_GAP_S = {"vllm": 0.25, "sglang": 0.5}  # for the 8B Llama on an H200


class Target(NamedTuple):
    name: str
    value: float
    bound: float
    is_upper_bound: bool = True

    def __str__(self) -> str:
        is_met = self.value <= self.bound if self.is_upper_bound else self.value >= self.bound
        wanted = f"at {'most' if self.is_upper_bound else 'least'} {self.bound:g}"
        return f"{'met' if is_met else 'MISSED':6} {self.name}: {self.value:.3g} ({wanted})"


def targets(engine: str, results: Mapping[str, Figures]) -> list[Target]:
    """Each figure of the flags is the best that any set of them has reached."""
    ours, gap_s = results[TIDEGATE], MOST_GAP_S[engine]
    listed = [
        Target("a stream's longest gap, s", ours["stream_gap_s"], gap_s),
        Target("a short prompt's longest wait, s", ours["short_longest_s"], 2 * gap_s),
        Target("the stream's speed, of its own", ours["stream_speed"], 0.4, False),
        Target("the long prompt's speed, of its own", ours["long_alone_s"] / ours["long_beside_s"], 0.4, False),
        Target("a cold prompt's time in the team, of its own", ours["cold_s"] / ours["long_alone_s"], 2.5),
    ]
    if stock := results.get(STOCK):
        ratios = {name: ours[name] / stock[name] for name in ("long_alone_s", "batch_tokens_a_second", "turn_p95_s")}
        listed += [
            Target("a lone prompt's time, of stock's", ratios["long_alone_s"], 1.03),
            Target("a saturated batch's throughput, of stock's", ratios["batch_tokens_a_second"], 0.95, False),
            Target("a cached turn's p95, of stock's", ratios["turn_p95_s"], 0.2),
        ]
    if flags := [figures for name, figures in results.items() if name not in (STOCK, TIDEGATE)]:
        p95_s, turn_gap_s = (min(figures[name] for figures in flags) for name in ("turn_p95_s", "turn_gap_s"))
        turns = max(figures["turns_a_minute"] for figures in flags)
        listed += [
            Target("a cached turn's p95, of the best flags'", ours["turn_p95_s"] / p95_s, 1),
            Target("the team's longest gap, of the best flags'", ours["turn_gap_s"] / turn_gap_s, 1),
            Target("turns a minute, of the best flags'", ours["turns_a_minute"] / turns, 0.98, False),
        ]
    return listed
