"""What a worker gives for a post-mortem."""

import itertools

from tidegate.workers.engines import redaction
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.node.description import describe_host
from tidegate.workers.runtimes.worker_log import WorkerLog
from tidegate.workers.spec import LogPage, NodeRecord

RECORDED_LINES = 2000
RECORDED_CHARS = 1 << 20
_PREFLIGHT_FACTS = ("engine_version", "unified", "weights_bytes", "problems", "notes")


def record_node(log: WorkerLog, preflight: NodeFacts | None) -> NodeRecord:
    whole, may_quote = log.read()
    sizes = itertools.accumulate(map(len, reversed(whole.lines[-RECORDED_LINES:])))
    start = len(whole.lines) - sum(size <= RECORDED_CHARS for size in sizes)
    lines = whole.lines[start:]
    shareable = (
        redaction.redact(line) if quotes else line for line, quotes in zip(lines, may_quote[start:], strict=True)
    )
    facts = describe_host()
    if preflight:
        facts |= {name: getattr(preflight, name) for name in _PREFLIGHT_FACTS}
        facts["image"] = preflight.image.id if preflight.image else None
    end = LogPage(whole.log_id, whole.end, lines)
    return NodeRecord(facts, end, tuple(redaction.condense(shareable)))
