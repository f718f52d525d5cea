"""The content of `tidegate report`, which is for strangers to read: it has no secret, and no text of a client's."""

import datetime
import importlib.metadata
import json
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tidegate.controller import version
from tidegate.controller.admin import views
from tidegate.controller.admin.client import as_json
from tidegate.controller.state.events import Event
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.engines import redaction
from tidegate.workers.runtimes import secrecy
from tidegate.workers.spec import NodeRecord

Report = dict[str, Any]

_HEADER = {"format": "tidegate-report", "version": 1}
# Where a failure's message begins to quote the engine. `Group` writes both.
_QUOTE = re.compile(r"\branks? \d+(?: to \d+)? on \S+: |The engine's last output:")
# Any other variable may hold a secret under a name that does not show it.
_TUNING_VARIABLE = re.compile(
    r"(VLLM|SGLANG|SGL|DSV\d+|NCCL|GLOO|UCX|NVSHMEM|CUDA|CUBLAS|TORCH\w*|PYTORCH|TRITON|FLASHINFER|OMP|HF_HUB)_\w+|MAX_JOBS"
)
_VARIABLE_KEY = re.compile(r"(?:placement\[\d+\]\.)?env\.(.*)")
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z\d_]*)=("[^"]*"|'[^']*'|[^\s'"]+)""")


def build(
    now: Snapshot, events: Sequence[Event], nodes: Mapping[int, NodeRecord], error: str, scrub: Callable[[str], str]
) -> Report:
    """`nodes` is by worker, and `error` is what has ended the deployment."""
    budget = None
    if (shown := now.shown_budget) and now.sized:
        budget = as_json(views.budget(shown, now.sized.report, now.sized.report_path, now.node_of))
    story = {"error": error, "status": as_json(views.status(now)), "events": _plain_events(events)}
    has_gateway = now.identity.settings.get("gateway.enabled") == "true"
    if (
        now.history.has_served or now.identity.models or not has_gateway
    ):  # the gateway lets no request near an engine's first boot
        story = _map_texts(story, without_quotes)
    report = {
        **empty(),
        "config": {key: _shareable_setting(key, value) for key, value in now.identity.settings.items()},
        **story,
        "budget": budget,
        "nodes": [_plain_node(index, record) for index, record in sorted(nodes.items())],
    }
    shareable: Report = _map_texts(report, lambda text: secrecy.hide_named(scrub(text)))
    return shareable


def empty() -> Report:
    versions = {"tidegate": version.describe(), "ray": importlib.metadata.version("ray")}
    versions |= {"python": platform.python_version(), "system": platform.platform()}
    return {**_HEADER, "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), "versions": versions}


def with_aftermath(saved: Report, events: Sequence[Event], logs: Mapping[str, Sequence[str]]) -> Report:
    """Add what was written after the report was saved. Any of it may come from a time when requests ran."""
    aftermath = {
        "later_events": _map_texts(_plain_events(events), without_quotes),
        "later_logs": {name: list(redaction.condense(map(redaction.redact, lines))) for name, lines in logs.items()},
    }
    return saved | {key: _map_texts(value, secrecy.hide_named) for key, value in aftermath.items() if value}


def encode(report: Report) -> bytes:
    return json.dumps(report, indent=1).encode() + b"\n"


def without_quotes(message: str) -> str:
    if (quote := _QUOTE.search(message)) is None:
        return message
    quoted_lines = message[quote.end() :].split("\n")
    return message[: quote.end()] + "\n".join(redaction.condense(map(redaction.redact, quoted_lines)))


def _plain_events(events: Sequence[Event]) -> list[dict[str, Any]]:
    return [as_json(views.event(event)) for event in events]


def _plain_node(index: int, record: NodeRecord) -> dict[str, Any]:
    return {"worker": index, **record.facts, "log": record.shareable_log}


def _shareable_setting(key: str, value: str) -> str:
    if variable := _VARIABLE_KEY.fullmatch(key):
        return _shareable_variable(variable[1], value)
    if key.startswith("container."):
        return _ASSIGNMENT.sub(lambda match: f"{match[1]}={_shareable_variable(match[1], match[2])}", value)
    return value


def _shareable_variable(name: str, value: str) -> str:
    if secrecy.is_secret_name(name):
        return secrecy.HIDDEN
    return value if _TUNING_VARIABLE.fullmatch(name) else redaction.LEFT_OUT


def _map_texts(plain: Any, change: Callable[[str], str]) -> Any:
    if isinstance(plain, dict):
        return {key: _map_texts(value, change) for key, value in plain.items()}
    if isinstance(plain, list | tuple):
        return [_map_texts(value, change) for value in plain]
    return change(plain) if isinstance(plain, str) else plain
