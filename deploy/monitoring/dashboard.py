"""Print the Grafana dashboard as JSON. `make dashboard` writes it to grafana/dashboards/tidegate.json."""

import itertools
import json
from collections.abc import Mapping
from string import ascii_uppercase

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as look
from grafana_foundation_sdk.models import dashboard as model

Panel = timeseries.Panel | stat.Panel | bargauge.Panel

SOURCE = look.DataSourceRef(type_val="prometheus", uid="${datasource}")
# `=`, never `=~`: a dot in a deployment's name is a dot.
DEPLOYMENT = 'deployment="$deployment"'
MODEL = f'{DEPLOYMENT}, model="$model"'  # without `models` it is empty, as is the label
REPLICA = f'{MODEL}, replica=~"$replica|"'  # a sole replica's series have no such label
RANKS = f'{REPLICA}, rank=~"$rank"'
EACH_RANK = "rank {{rank}}"
FULL_WIDTH = 24


def per_rank(metric: str) -> str:
    """Give a rank one line, also when a restart moves it to another node."""
    return f"max by (rank) ({metric}{{{RANKS}}})"


def extreme(kind: str, metric: str) -> str:
    """Take the `min` or `max` around each point, so that zooming out hides no spike."""
    return f"{kind} by (rank) ({kind}_over_time({metric}{{{RANKS}}}[$__rate_interval]))"


def per_second(counter: str) -> str:
    return f"sum by (rank) (rate({counter}{{{RANKS}}}[$__rate_interval]))"


def per_minute(counter: str) -> str:
    return f"60 * {per_second(counter)}"


def overall(metric: str) -> str:
    return f"max({metric}{{{DEPLOYMENT}}})"


def of_replica(metric: str) -> str:
    return f"max({metric}{{{REPLICA}}})"


def stroke(color: str, dashed: bool = False, fill: int = 0) -> list[model.DynamicConfigValue]:
    properties = {
        "color": {"mode": "fixed", "fixedColor": color},
        "custom.lineStyle": {"fill": "dash", "dash": [6, 6]} if dashed else {"fill": "solid"},
        "custom.fillOpacity": fill,
    }
    return [model.DynamicConfigValue(name, value) for name, value in properties.items()]


def plain_color() -> dashboard.FieldColor:
    """Or Grafana's default thresholds would paint every value over 80 red."""
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")


def graph(title: str, description: str, unit: str, lines: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    """`lines` maps each legend to its PromQL."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .span(width)
        .height(8)
        .axis_soft_min(0)
        .show_points(look.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(True).placement(look.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(look.TooltipDisplayMode.MULTI).sort(look.SortOrder.DESCENDING))
    )
    for ref_id, (legend, promql) in zip(ascii_uppercase, lines.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(promql).legend_format(legend).range())
    return panel


def steps(title: str, description: str, unit: str, lines: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    """Make a graph for whole numbers that jump."""
    return (
        graph(title, description, unit, lines, width).line_interpolation(look.LineInterpolation.STEP_AFTER).decimals(0)
    )


def latest(promql: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").expr(promql).legend_format(legend).instant()


def figure(title: str, description: str, promql: str, legend: str = "") -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit("locale")
        .span(12)
        .height(4)
        .color_scheme(plain_color())
        .graph_mode(look.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(latest(promql, legend or title))
    )


def memory() -> list[Panel]:
    reserved, floor = per_rank("tidegate_memory_reserved_bytes"), per_rank("tidegate_memory_floor_bytes")
    exhausted = f"{reserved} + {per_rank('tidegate_memory_available_bytes')}"
    lines = {
        "allocated": (per_rank("tidegate_memory_allocated_bytes"), stroke("green", fill=25)),
        "allocated, 30 s peak": (extreme("max", "tidegate_memory_allocated_peak_bytes"), stroke("green", dashed=True)),
        "reserved": (reserved, stroke("blue", fill=10)),
        "reserved, 30 s peak": (extreme("max", "tidegate_memory_reserved_peak_bytes"), stroke("blue", dashed=True)),
        "floor begins": (f"{exhausted} - {floor}", stroke("orange")),
        "out of memory": (exhausted, stroke("red")),
    }
    panel = graph(
        "Rank $rank: reserved, allocated and the floor",
        "The floor is memory that must stay available, so it is the gap between the two upper lines. Reserved should "
        "stay under the orange one, reserved + available - floor. Both sink when another process takes memory.",
        "bytes",
        {legend: promql for legend, (promql, _) in lines.items()},
        FULL_WIDTH,
    )
    for legend, (_, style) in lines.items():
        panel.override_by_name(legend, style)
    return [panel.height(10).repeat("rank").repeat_direction("h").max_per_row(4)]


def headroom() -> list[Panel]:
    return [
        graph(
            "Headroom",
            "What a step could take above the floor, with its cache given back. The tuner goes by the worst rank.",
            "bytes",
            {EACH_RANK: extreme("min", "tidegate_memory_headroom_bytes")},
        ),
        graph(
            "Available memory",
            "What each rank could still take. It should stay above the floor.",
            "bytes",
            {
                EACH_RANK: extreme("min", "tidegate_memory_available_bytes"),
                "floor": overall("tidegate_memory_floor_bytes"),
            },
        ).override_by_name("floor", stroke("orange", dashed=True)),
    ]


def prefill() -> list[Panel]:
    return [
        steps(
            "Chunk size",
            "The largest chunk allowed, in tokens. A long prefix may get a smaller one.",
            "locale",
            {"allowed": overall("tidegate_chunk_tokens"), "full speed": of_replica("tidegate_max_chunk_tokens")},
            width=8,
        ).override_by_name("full speed", stroke("text", dashed=True)),
        steps(
            "Holds and pins",
            "1 while prefills that do not fit wait for memory, and for each knob that the tuner may not move.",
            "none",
            {
                "prefills held": f"max({extreme('max', 'tidegate_prefill_held')})",
                "{{knob}} pinned": f"max by (knob) (tidegate_knob_pinned{{{DEPLOYMENT}}})",
            },
            width=8,
        ).max(1),
        graph(
            "Prefill rate",
            "Tokens prefilled each second, idle time included. Every rank runs the same steps.",
            "suffix: tokens/s",
            {"prefill": f"max({per_second('tidegate_prefill_tokens_total')})"},
            width=8,
        ),
    ]


def releases() -> list[Panel]:
    return [
        graph(
            "Releases",
            "How often the busiest rank gives its cache back. Observe mode withholds the releases that it would make.",
            "opm",
            {
                "threshold or floor": f"max({per_minute('tidegate_empty_cache_total')})",
                "idle": f"max({per_minute('tidegate_idle_releases_total')})",
                "withheld": f"max({per_minute('tidegate_withheld_releases_total')})",
            },
            width=8,
        ),
        graph(
            "Workspace",
            "The block that prefill steps take their tensors from, in place of releases. A CPU rank has none.",
            "bytes",
            {EACH_RANK: extreme("max", "tidegate_workspace_bytes")},
            width=8,
        ),
        steps(
            "Overruns and faults",
            "Since the engine's launch, on the worst rank: steps that took more than predicted, and governor errors.",
            "none",
            {
                "overruns": f"max({per_rank('tidegate_transient_overruns_total')})",
                "faults": f"max({per_rank('tidegate_governor_faults_total')})",
            },
            width=8,
        ),
    ]


def budget() -> list[Panel]:
    items = (
        bargauge.Panel()
        .title("Rank $rank: budget")
        .description("Where the rank's memory goes, as agreed at boot. Empty items are left out.")
        .datasource(SOURCE)
        .unit("bytes")
        .min(0)
        .span(FULL_WIDTH)
        .height(8)
        .repeat("rank")
        .repeat_direction("h")
        .max_per_row(4)
        .color_scheme(plain_color())
        .orientation(look.VizOrientation.HORIZONTAL)
        .display_mode(look.BarGaugeDisplayMode.BASIC)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(latest(f"sort_desc(max by (rank, item) (tidegate_budget_bytes{{{RANKS}}}) > 0)", "{{item}}"))
    )
    return [
        figure("KV cache", "Its present size, in tokens.", f"min(tidegate_kv_tokens{{{REPLICA}}})"),
        figure("Context", "The most tokens that one request may have.", of_replica("tidegate_context_tokens")),
        steps(
            "KV cache size",
            "In tokens, with the sizes that can be set.",
            "locale",
            {
                "size": f"min(tidegate_kv_tokens{{{REPLICA}}})",
                "least": of_replica("tidegate_kv_min_tokens"),
                "most": of_replica("tidegate_kv_max_tokens"),
            },
        ),
        steps(
            "KV memory returned",
            "How far each rank's cache is below its size at boot.",
            "bytes",
            {"rank {{rank}}": per_rank("tidegate_kv_returned_bytes")},
        ),
        items,
    ]


def restarts() -> list[Panel]:
    states = f"max by (state) (tidegate_state{{{DEPLOYMENT}}})"
    state = figure("State", "What the deployment is doing now.", f"{states} == 1", "{{state}}")
    return [
        state.text_mode(look.BigValueTextMode.NAME).no_value("no controller"),
        figure("Launches", "How often the engine has been launched.", of_replica("tidegate_generation")),
        steps(
            "Restarts",
            "The running total for each cause.",
            "none",
            {"{{cause}}": f"max by (cause) (tidegate_restarts_total{{{REPLICA}}})"},
            width=8,
        ),
        steps(
            "Serving",
            "1 while the deployment serves. In a gap, the controller did not answer.",
            "none",
            {"serving": f"min(min_over_time(tidegate_ready{{{DEPLOYMENT}}}[$__rate_interval]))"},
            width=8,
        ).max(1),
        graph(
            "Sample age",
            "Time since each rank reported. While it grows, that rank's other lines repeat an old reading.",
            "s",
            {EACH_RANK: extreme("max", "tidegate_sample_age_seconds")},
            width=8,
        ),
    ]


def rate_by(label: str, counter: str) -> str:
    return f"sum by ({label}) (rate({counter}{{{DEPLOYMENT}}}[$__rate_interval]))"


def total(metric: str) -> str:
    return f"sum({metric}{{{DEPLOYMENT}}})"


def quantile(share: float, buckets: str) -> str:
    return f"histogram_quantile({share}, {rate_by('le', buckets)})"


def work() -> list[Panel]:
    prompts, hits = (rate_by("deployment", f"tidegate_{kind}_tokens_total") for kind in ("prompt", "cached"))
    of_key = {kind: rate_by("key", f"tidegate_key_{kind}_tokens_total") for kind in ("prompt", "cached", "output")}
    computed = f"({of_key['prompt']} - {of_key['cached']} + {of_key['output']})"
    return [
        steps(
            "Queue",
            "The engine's requests, by what they are doing.",
            "none",
            {
                "waiting": total("tidegate_queued_requests"),
                "prefilling": total("tidegate_prefilling_requests"),
                "decoding": total("tidegate_decoding_requests"),
            },
            width=8,
        ),
        graph(
            "Prompts to compute",
            "The tokens that started prefills have left, and the whole prompts of the requests that wait.",
            "locale",
            {"left in prefills": total("tidegate_prefill_left_tokens"), "waiting": total("tidegate_queued_tokens")},
            width=8,
        ),
        graph(
            "Longest wait",
            "The age of the oldest request in the engine's queue.",
            "s",
            {"longest wait": overall("tidegate_longest_queued_seconds")},
            width=8,
        ),
        graph(
            "Output rate",
            "Tokens generated each second, over all requests.",
            "suffix: tokens/s",
            {"output": rate_by("deployment", "tidegate_output_tokens_total")},
            width=8,
        ),
        graph(
            "Cache use and hits",
            "The share of the KV cache that running requests hold, and of prompt tokens that the prefix cache had.",
            "percentunit",
            {"in use": overall("tidegate_kv_usage_ratio"), "hit rate": f"{hits} / {prompts}"},
            width=8,
        ).max(1),
        graph(
            "Share of each key",
            "Its part of the tokens that were computed: those of prompts that were not cached, and the output.",
            "percentunit",
            {"{{key}}": f"{computed} / scalar(sum{computed})"},
            width=8,
        ).max(1),
    ]


def requests() -> list[Panel]:
    def each_minute(counter: str, label: str) -> str:
        return f"60 * {rate_by(label, counter)}"

    first_tokens, gaps = "tidegate_gateway_first_token_seconds_bucket", "tidegate_gateway_gap_seconds_bucket"
    return [
        steps(
            "Running and held",
            "Requests that the engine is working on, and those that wait in the gateway while it is away.",
            "none",
            {
                "running": overall("tidegate_gateway_running_requests"),
                "held": overall("tidegate_gateway_held_requests"),
            },
        ),
        graph(
            "Resumed and failed",
            "Cut requests that a later generation took up, and the errors of the gateway and the engine.",
            "opm",
            {
                "resumed: {{how}}": each_minute("tidegate_gateway_resumed_total", "how"),
                "failed: {{reason}}": each_minute("tidegate_gateway_failed_total", "reason"),
                "engine: {{kind}}": each_minute("tidegate_gateway_engine_errors_total", "kind"),
            },
        ),
        graph(
            "Time to first token",
            "From a stream's request to its first text, with any wait for the engine.",
            "s",
            {"median": quantile(0.5, first_tokens), "p99": quantile(0.99, first_tokens)},
        ),
        graph(
            "Gaps",
            "The time between two outputs of a stream. A long prefill beside it shows in the upper lines.",
            "s",
            {"median": quantile(0.5, gaps), "p99": quantile(0.99, gaps), "longest, rounded up": quantile(1, gaps)},
        ),
    ]


def replicas() -> list[Panel]:
    def each(kind: str, metric: str) -> dict[str, str]:
        return {"replica {{replica}}": f"{kind} by (replica) ({metric}{{{MODEL}}})"}

    prompts, hits = (rate_by("model, replica", f"tidegate_{kind}_tokens_total") for kind in ("prompt", "cached"))
    counts = {"serving": f"sum(tidegate_replica_ready{{{DEPLOYMENT}}})", "wanted": overall("tidegate_wanted_replicas")}
    running = each("max", "tidegate_replica_running_requests")
    return [
        steps("Replicas", "One more than is wanted serves during a rolling change.", "none", counts, width=6),
        steps("Requests by replica", "Those that the gateway has there now.", "none", running, width=6),
        graph(
            "Cache use by replica",
            "The share of the KV cache that running requests hold.",
            "percentunit",
            each("max", "tidegate_kv_usage_ratio"),
            width=6,
        ),
        graph(
            "Hits by replica",
            "The share of prompt tokens that the prefix cache had.",
            "percentunit",
            {"{{model}} replica {{replica}}": f"{hits} / {prompts}"},
            width=6,
        ),
    ]


def models() -> list[Panel]:
    def each(metric: str, labels: str = "") -> dict[str, str]:
        return {"{{model}}": f"max by (model) ({metric}{{{DEPLOYMENT}{labels}}})"}

    asked = {"{{model}}": f"60 * {rate_by('model', 'tidegate_model_requests_total')}"}
    return [
        steps("Models", "1 while it serves.", "none", each("tidegate_model_state", ', state="ready"'), width=6),
        graph("Requests by model", "Those that have named it.", "opm", asked, width=6),
        steps(
            "Held by model", "Requests that wait for its boot.", "none", each("tidegate_model_held_requests"), width=6
        ),
        steps("KV cache by model", "In tokens. It follows the load.", "none", each("tidegate_kv_tokens"), width=6),
    ]


def choice(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .allow_custom_value(False)
    )


def build() -> model.Dashboard:
    ranks = (
        choice("rank", f"tidegate_memory_reserved_bytes{{{DEPLOYMENT}}}")
        .sort(model.VariableSort.NUMERICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(model.VariableOption(text="All", value="$__all"))
    )
    board = (
        dashboard.Dashboard("Tidegate")
        .uid("tidegate")
        .tags(["tidegate"])
        .time("now-1h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(choice("deployment", "tidegate_ready").sort(model.VariableSort.ALPHABETICAL_ASC))
        .with_variable(
            choice("model", f"tidegate_model_state{{{DEPLOYMENT}}}").sort(model.VariableSort.ALPHABETICAL_ASC)
        )
        .with_variable(
            choice("replica", f"tidegate_replica_ready{{{DEPLOYMENT}}}").sort(model.VariableSort.NUMERICAL_ASC)
        )
        .with_variable(ranks)
    )
    rows = {
        "Work": work(),
        "Requests": requests(),
        "Models": models(),
        "Replicas": replicas(),
        "Memory": memory(),
        "Headroom": headroom(),
        "Prefill": prefill(),
        "Releases": releases(),
        "KV budget": budget(),
        "Restarts": restarts(),
    }
    ids = itertools.count(1)
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board.build()


if __name__ == "__main__":
    print(json.dumps(build(), cls=JSONEncoder, indent=2, sort_keys=True))
