"""`top` and `status --watch`: the dashboard's picture in a terminal."""

import collections
import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tidegate.controller.admin.client import Unreachable
from tidegate.controller.cli import render, traffic
from tidegate.controller.cli.render import Plain

EVERY_S = 1
BAR_CELLS = 40
HISTORY = 30
_HEIGHTS = "▁▂▃▄▅▆▇█"
_LEGEND = "█ allocated  ▒ cache  · available  ░ floor"


class Picture:
    def __init__(self) -> None:
        self._reserved: dict[int, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=HISTORY)
        )

    def draw(self, status: Plain) -> str:
        return "\n".join([render.status(status), *self._memory(status)])

    def draw_top(self, status: Plain) -> str:
        lines = [
            f"{status['name']} is {status['state']}: {status['detail']}",
            *traffic.summary(status, has_tables=True),
        ]
        lines += [f"Note      {note}" for note in status["notes"]]
        return "\n".join(
            [
                *lines,
                *render.models(status),
                *render.replicas(status),
                *_prefills(status),
                *_keys(status),
                *self._memory(status),
            ]
        )

    def _memory(self, status: Plain) -> list[str]:
        rows = []
        for rank in status["ranks"]:
            memory = rank["memory"]
            if not memory:
                continue
            reserved_bytes = memory["reserved_bytes"]
            allocated_bytes = min(reserved_bytes, memory["allocated_bytes"])
            whole_bytes = max(1, reserved_bytes + memory["available_bytes"])
            floor_at = max(reserved_bytes, whole_bytes - rank["knobs"]["floor_bytes"])
            history = self._reserved[rank["rank"]]
            history.append(reserved_bytes / whole_bytes)
            edges = [edge / whole_bytes for edge in (allocated_bytes, reserved_bytes, floor_at, whole_bytes)]
            late = f"silent for {memory['age_s']:.0f} s" if memory["age_s"] > 5 else ""
            rows.append([str(rank["rank"]), _bar(edges, "█▒·░"), _spark(history), late])
        return _table(["rank", _LEGEND, f"reserved, last {HISTORY * EVERY_S} s", ""], rows)


def watch(read: Callable[[], Plain], as_json: bool, draw: Callable[[Plain], str]) -> None:
    """Show the status until Ctrl-C. This outlasts a controller that is being replaced."""
    console = Console()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        if as_json:
            for status in _poll(read):
                print(json.dumps({"error": str(status)} if isinstance(status, Unreachable) else status), flush=True)
        frames = (str(status) if isinstance(status, Unreachable) else draw(status) for status in _poll(read))
        if not console.is_terminal or console.is_dumb_terminal:
            for frame in frames:
                print(frame, end="\n\n", flush=True)
        with Live(console=console, auto_refresh=False) as live:
            for frame in frames:
                live.update(Text(frame, no_wrap=True), refresh=True)


def _poll(read: Callable[[], Plain]) -> Iterator[Plain | Unreachable]:
    yield read()  # at first, no answer means a wrong address
    while True:
        time.sleep(EVERY_S)
        try:
            yield read()
        except Unreachable as error:
            yield error


def _prefills(status: Plain) -> list[str]:
    rows = []
    for prefill in status["activity"]["prefills"] if status["activity"] else ():
        tokens = [prefill[f"{kind}_tokens"] for kind in ("cached", "done", "prompt")]
        bar = _bar([count / max(1, tokens[-1]) for count in tokens], "▒█·")
        rows.append([bar, *(f"{count:,}" for count in tokens), traffic.seconds(prefill["age_s"])])
    return _table(["prefill  ▒ cached  █ computed  · left", "cached", "done", "prompt", "age"], rows)


def _keys(status: Plain) -> list[str]:
    rows = []
    for key in status["gateway"]["keys"] if status["gateway"] else ():
        counts = (
            key[name] for name in ("open_requests", "requests", "prompt_tokens", "cached_tokens", "output_tokens")
        )
        rows.append([key["name"], f"{key['share']:.0%}", *(f"{count:,}" for count in counts)])
    return _table(["key, last minute", "share", "open", "requests", "prompt tokens", "cached", "output"], rows)


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", render.table(heading, rows)] if rows else []


def _bar(edges: Sequence[float], cells: str) -> str:
    bar = ""
    for edge, cell in zip(edges, cells, strict=True):
        bar = bar.ljust(round(edge * BAR_CELLS), cell)
    return bar


def _spark(fractions: Sequence[float]) -> str:
    """Draw a sparkline that is scaled to its own range, since the KV cache would dwarf any change."""
    low = min(fractions)
    span = max(0.01, max(fractions) - low)
    return "".join(_HEIGHTS[round((fraction - low) / span * (len(_HEIGHTS) - 1))] for fraction in fractions)
