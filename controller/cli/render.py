"""What the commands print for people. Each view is made from the same data as its `--json`."""

import datetime
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from tidegate.adapters.protocol.levers import against_managing
from tidegate.controller.cli import traffic
from tidegate.controller.config.units import MIB, show_bytes, show_chunks
from tidegate.controller.state.events import Event

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plain = Mapping[str, Any]

# What these items are where there is no GPU. JSON keeps the names.
_ON_CPU = {"graphs": "warm_up", "non_torch": "other_processes", "allocator_slack": "malloc_slack"}


def events(plain: Plain) -> str:
    return "\n".join(
        str(Event(datetime.datetime.fromisoformat(event["time"]).timestamp(), event["kind"], event["message"]))
        for event in plain["events"]
    )


def knobs(plain: Plain) -> str:
    shown = []
    for name, value in plain["knobs"].items():
        if value is None:
            setting = f"{name}=auto"
        else:
            setting = f"{name}={show_bytes(value) if name.endswith('_bytes') else value}"
        if name in plain["pinned"]:
            shown.append(f"{setting} (pinned)")
        elif name not in (*plain["idle_knobs"], "kv_tokens"):
            shown.append(setting)
    return ", ".join(shown)


def status(plain: Plain) -> str:
    lines = [
        f"{plain['name']} is {plain['state']}: {plain['detail']}",
        *([] if plain["models"] else [f"Model     {plain['model']}"]),
    ]
    if ranks := plain["ranks"]:
        lines.append(f"Engine    {plain['engine']} {ranks[0]['engine_version']}, generation {plain['generation']}")
        lines.append(f"Mode      {plain['mode']}")
        lines.append(f"Adapters  {', '.join(ranks[0]['adapters'])}")
    if plain["kv_tokens"]:
        lines.append(f"KV cache  {plain['kv_tokens']:,} tokens, for contexts of up to {plain['context_tokens']:,}")
    if cache := plain["kv_cache"]:
        lines.append(f"Resizing  {_resizing(plain, cache)}")
    if weights := plain["kept_weights"]:
        what = (
            f"load them again: {weights['why_not']}" if weights["why_not"] else f"keep {show_bytes(weights['bytes'])}"
        )
        lines.append(f"Weights   a restart would {what}")
    if kept := plain["kept_cache"]:
        what = f"no prefixes: {kept['why_not']}" if kept["why_not"] else f"{kept['tokens']:,} tokens of prefixes"
        lines.append(f"Kept      a restart would keep {what}")
    if standby := plain["standby"]:
        lines.append(f"Standby   {_standby(standby)}")
    if plain["knobs"]:
        lines.append(f"Knobs     {knobs(plain)}")
    limits = plain["chunk_limits"]
    if len(limits) > 1:
        steps = (f"{limit['chunk_tokens']:,} up to a prefix of {limit['prefix_tokens']:,}" for limit in limits)
        lines.append(f"Chunks    {'; '.join(steps)}")
    lines += traffic.summary(plain)
    lines += [f"Note      {note}" for note in plain["notes"]]
    if plain["restarts"]:
        lines.append(f"Restarts  {plain['restarts']}")
    lines += [*models(plain), *replicas(plain)]
    if rows := [_rank_row(rank) for rank in ranks if rank["memory"]]:
        heading = "rank node pid reserved allocated available headroom chunk prefills releases"
        lines += ["", table(heading.split(), rows)]
    if plain["failures"]:
        lines += _failure(plain["failures"][-1])
    return "\n".join(lines)


def changes(plain: Plain) -> str:
    if not plain["changes"]:
        return "The deployment has this config already."
    lines = []
    for change in plain["changes"]:
        line = f"{change['key']}: {change['old']} -> {change['new']}"
        lines.append(f"{line} (live)" if change["live"] else line)
    lines += [f"Note: {note}" for note in plain["notes"]]
    if not plain["restarts"]:
        lines.append("This takes no restart.")
    elif any(change["key"].startswith("models[") for change in plain["changes"]):
        waiting = " Requests for one that restarts will wait." if plain["pauses"] else ""
        lines.append(f"This launches the models that are new or changed, and the others serve on.{waiting}")
    elif plain["pauses"]:
        lines += ["Requests will pause until it serves again.", "This takes a restart of the engine."]
    else:
        lines.append("This restarts one replica after another, with no pause.")
    return "\n".join(lines)


def models(plain: Plain) -> list[str]:
    """Return the lines of their table, if the config has `models`."""
    rows = []
    notes = [plain["rollout"]] if plain["rollout"] else []
    for model in plain["models"]:
        activity, replicas = model["activity"] or {}, model["replicas"]
        serving = f"{sum(replica['state'] == 'ready' for replica in replicas)} of {len(replicas)}"
        counts = [sum(replica[name] for replica in replicas) for name in ("kv_tokens", "running_requests")]
        counts += [activity.get("queued_requests", 0), model["held_requests"]]
        words = [model["name"], model["state"], "on demand" if model["on_demand"] else "always", serving]
        rows.append([*words, *(f"{count:,}" for count in counts), *_cache_shares(activity)])
        if model["state"] not in ("ready", "idle"):
            notes.append(f"{model['name']}: {model['detail']}")
    heading = ["model", "state", "start", "replicas", "KV tokens", "running", "queued", "held", "in use", "hits"]
    return ["", table(heading, rows), *notes] if rows else []


def _cache_shares(activity: Plain) -> list[str]:
    shares = (activity.get(name) for name in ("cache_usage", "cache_hit_rate"))
    return ["" if share is None else f"{share:.0%}" for share in shares]


def replicas(plain: Plain) -> list[str]:
    """Return the lines of their table, if there are several."""
    if len(plain["replicas"]) < 2:
        return []
    rows = []
    notes = [plain["rollout"]] if plain["rollout"] else []
    for replica in plain["replicas"]:
        activity = replica["activity"] or {}
        counts = (replica["generation"], replica["kv_tokens"], replica["running_requests"])
        place = (str(replica["number"]), replica["state"], ", ".join(dict.fromkeys(replica["nodes"])))
        rows.append(
            [
                *place,
                replica["revision"][:7],
                *(f"{count:,}" for count in (*counts, activity.get("queued_requests", 0))),
                *_cache_shares(activity),
            ]
        )
        if replica["state"] != "ready":
            notes.append(f"replica {replica['number']}: {replica['detail']}")
    heading = [
        "replica",
        "state",
        "nodes",
        "revision",
        "generation",
        "KV tokens",
        "running",
        "queued",
        "in use",
        "hits",
    ]
    return ["", table(heading, rows), *notes]


def budget(plain: Plain) -> str:
    ranks = plain["ranks"]
    limiting = ranks[plain["limiting_rank"]]
    rows = [["node", *(rank["node"] for rank in ranks), ""]] if limiting["node"] else []
    rows.append(["memory", *(_mib(rank["total_bytes"]) for rank in ranks), _union(ranks, "source")])
    for items in zip(*(rank["items"] for rank in ranks), strict=True):
        if any(round(item["bytes"] / MIB) for item in items):
            name = items[0]["name"]
            if plain["device"] == "cpu":
                name = _ON_CPU.get(name, name)
            sizes = (_mib(item["bytes"]) for item in items)
            rows.append([f"- {name}", *sizes, _union(items, "origin")])
    rows.append(["= KV offer", *(_mib(rank["offered_bytes"]) for rank in ranks), ""])
    rows.append(["  in tokens", *(f"{rank['offered_tokens']:,}" for rank in ranks), ""])
    titles = [f"rank {rank['rank']}" for rank in ranks]
    if len(ranks) > 1 and not plain["pinned"]:
        titles[plain["limiting_rank"]] += " (limiting)"
    heading = ["", *titles, "from"]
    chunks = show_chunks(plain["chunk_tokens"], plain["min_chunk_tokens"])
    notes = {
        "KV cache": f"{plain['kv_tokens']:,} tokens on every rank; {plain['reason']}",
        "Context": f"{plain['context_tokens']:,} tokens at most, in chunks of {chunks}",
        "Transient": limiting["transient_cause"],
        "Probe": _probe(plain["probe"]),
        "Engine": plain["native"] and f"does its own {' and '.join(plain['native'])}",
        "Report": plain["report_path"],
    }
    return "\n".join([table(heading, rows), "", *(f"{name:<10} {text}" for name, text in notes.items() if text)])


def doctor(plain: Plain) -> str:
    lines = [f"{plain['engine']} {plain['version']} in {plain['python']}"]
    for adapter in dict.fromkeys(hook["adapter"] for hook in plain["hooks"]):
        hooks = [hook for hook in plain["hooks"] if hook["adapter"] == adapter]
        misfits = [hook for hook in hooks if hook["problem"]]
        lines.append(f"  {adapter:<8} {len(hooks) - len(misfits)} of {len(hooks)} symbols fit")
        for hook in misfits:
            where = f" (needed on {hook['device']})" if hook["device"] else ""
            lines.append(f"    {hook['problem']}{where}")
    if plain["native"]:
        lines.append(f"  The engine does its own {' and '.join(plain['native'])}.")
    if not plain["fits"]:
        return "\n".join([*lines, "This build cannot run: Tidegate finds no way into its ranks."])
    lines += [f"Mode    {plain['mode']}", f"Levers  {', '.join(plain['levers'])}"]
    if lacks := plain["lacks"]:
        lines.append(f"Lacks   {', '.join(lacks)}")
    if plain["mode"] == "guard" and not against_managing(lacks, probe=False):
        lines.append("With `memory.probe: false` it is managed.")
    return "\n".join(lines)


def checked(plain: Plain) -> str:
    lines = []
    for model in plain.get("models", [plain]):
        layout = ", ".join(f"{key} {value}" for key, value in model["parallel"].items())
        legal = "; ".join(f"{key} {', '.join(map(str, values))}" for key, values in model["legal"].items())
        name = "" if model is plain else f"{model['name']} is "
        lines.append(f"OK: {name}{model['model']} ({model['attention'].upper()}) on {model['engine']} with {layout}")
        lines.append(f"Legal: {legal}")
    return "\n".join([*lines, *(f"Note: {note}" for note in plain["notes"])])


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(heading):
        grid.add_column(title, justify="right" if index else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=10_000, markup=False, highlight=False, emoji=False, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _probe(probe: Plain | None) -> str:
    if probe is None:
        return "off"
    return (
        f"{probe['steps']} steps by Tidegate in {probe['seconds']:.1f} s, up to a chunk of "
        f"{probe['chunk_tokens']:,} on a prefix of {probe['prefix_tokens']:,}"
    )


def _standby(standby: Plain) -> str:
    if standby["why_none"]:
        return f"none: {standby['why_none']}"
    if standby["why_not_full"]:
        progress = "has done its imports" if standby["ready"] else "doing its imports"
        return f"{progress}, and boots no further: {standby['why_not_full']}"
    progress = "booted, and takes over at once" if standby["ready"] else "booting"
    return f"{progress}; each rank sets {show_bytes(standby['room_bytes'])} aside for it"


def _resizing(plain: Plain, cache: Plain) -> str:
    wanted_tokens = plain["knobs"]["kv_tokens"]
    sizing = "pinned" if cache["pinned"] else "auto"
    parts = [f"{sizing}, from {cache['min_tokens']:,} to {cache['max_tokens']:,} tokens"]
    if cache["boot_tokens"] != plain["kv_tokens"]:
        parts.append(f"{cache['boot_tokens']:,} at boot")
    if cache["returned_bytes"]:
        parts.append(f"{show_bytes(cache['returned_bytes'])} returned")
    if wanted_tokens != plain["kv_tokens"]:
        parts.append(f"on its way to {wanted_tokens:,}")
    return "; ".join(parts)


def _rank_row(rank: Plain) -> list[str]:
    memory = [_mib(rank["memory"][f"{figure}_bytes"]) for figure in ("reserved", "allocated", "available", "headroom")]
    if rank["memory"]["free_bytes"] is not None:
        memory[2] += f" ({_mib(rank['memory']['free_bytes'])} free)"
    counts = (rank["knobs"]["chunk_tokens"], rank["prefill_steps"], rank["releases"])
    return [str(rank["rank"]), rank["node"], str(rank["pid"]), *memory, *map(str, counts)]


def _failure(failure: Plain) -> list[str]:
    when = f"{datetime.datetime.fromisoformat(failure['time']).astimezone():%Y-%m-%d %H:%M:%S}"
    rows = []
    for rank in failure["ranks"]:
        memory = [_mib(rank["memory"][f"{figure}_bytes"]) for figure in ("reserved", "available")]
        step = ["", "", ""]
        if rank["steps"]:
            last = rank["steps"][-1]
            step = [f"{last['chunk_tokens']:,}", f"{last['prefix_tokens']:,}", _mib(last["headroom_bytes"])]
        rows.append([str(rank["rank"]), rank["node"], *memory, *step])
    heading = ["rank", "node", "reserved", "available", "last chunk", "on a prefix", "with headroom"]
    lines = ["", f"Generation {failure['generation']} failed at {when} ({failure['cause']}): {failure['message']}"]
    if rows:
        lines.append(table(heading, rows))
    return lines


def _mib(size_bytes: int) -> str:
    """Show the size in MiB, which is the one unit of all tables."""
    return f"{round(size_bytes / MIB):,} MiB"


def _union(records: Iterable[Plain], key: str) -> str:
    return ", ".join(dict.fromkeys(record[key] for record in records))
