"""The table and the plot of `benchmarks.policies`."""

import json
import statistics
from pathlib import Path
from typing import Any

MIB = 1 << 20
TITLES = {"scorer": "SGLang's DeepSeek-V4.1 scorer", "engine": "A two-layer DeepSeek-V3.2 served by vLLM"}
Row = dict[str, Any]


def summarise(rows: list[Row]) -> list[Row]:
    """Return the median time and the highest peak of each policy at each length."""
    groups: dict[tuple[int, str, float], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["tokens"], row["policy"], row["squeeze"]), []).append(row)
    summaries = []
    for _, runs in sorted(groups.items(), key=lambda group: group[0][0]):
        if any(run.get("died") for run in runs):
            summaries.append(runs[0] | {"died": True})
            continue
        stock = groups[runs[0]["tokens"], "stock", 0]
        seconds, stock_seconds = (statistics.median(run["seconds"] for run in some) for some in (runs, stock))
        summary = {
            "seconds": seconds,
            "time_ratio": seconds / stock_seconds,
            "reserved": max(run["reserved"] for run in runs),
            "live": max(run["live"] for run in runs),
            "stock_live": stock[0]["live"],
            # The sparse kernels add in no fixed order, so a near tie falls either way in stock's own runs.
            "same": all(
                run["output"] in [stock_run["output"] for stock_run in stock] and run.get("same_32_tokens", True)
                for run in runs
            ),
        }
        summaries.append(runs[0] | summary)
    return summaries


def table(rows: list[Row]) -> str:
    lines = [
        "| tokens | policy | ms | of stock | reserved MiB | live MiB | of stock's live | same output |",
        "|---" * 8 + "|",
    ]
    for row in summarise(rows):
        name = row["policy"] + (f", limit {row['squeeze']}" if row["squeeze"] else "")
        cells = ["out of memory", "", "", "", "", ""]
        if not row.get("died"):
            memory = [row["reserved"] // MIB, row["live"] // MIB, f"{row['reserved'] / row['stock_live']:.2f}"]
            cells = [
                f"{row['seconds'] * 1000:.0f}",
                f"{row['time_ratio']:.3f}",
                *memory,
                "yes" if row["same"] else "no",
            ]
        lines.append("| " + " | ".join(map(str, [row["tokens"], name, *cells])) + " |")
    return "\n".join(lines)


def plot(folder: Path) -> None:
    """Plot whichever results are in the folder."""
    from matplotlib import pyplot, rcParams

    results = {
        name: json.loads(path.read_text()) for name in TITLES if (path := folder / f"policies-{name}.json").exists()
    }
    rcParams.update({"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    figure, grid = pyplot.subplots(
        len(results), 2, figsize=(9, 3 * len(results) + 0.4), squeeze=False, layout="constrained"
    )
    for (memory, speed), (name, result) in zip(grid, results.items(), strict=True):
        rows = [row for row in summarise(result["runs"]) if not any(map(row.get, ("squeeze", "died", "pinned")))]
        for policy in dict.fromkeys(row["policy"] for row in rows):
            series = [row for row in rows if row["policy"] == policy]
            lengths = [f"{row['tokens'] >> 10}K" for row in series]
            style = {"color": "black", "lw": 2.5} if policy == "Tidegate" else {"lw": 1.2}
            memory.semilogy(
                lengths, [row["reserved"] / MIB / 1024 for row in series], marker=".", label=policy, **style
            )
            speed.plot(lengths, [row["time_ratio"] for row in series], marker=".", **style)
        memory.set(ylabel="peak reserved above rest, GiB", xlabel="prompt tokens")
        memory.set_title(f"{TITLES[name]}, {result['gpu']}", loc="left", fontsize=9)
        memory.yaxis.set_major_formatter("{x:g}")
        speed.set(ylabel="time to first token / stock's", xlabel="prompt tokens")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(folder / "policies.svg", metadata={"Date": None, "Creator": None})
