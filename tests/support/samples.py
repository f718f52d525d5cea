"""Inputs for the pure decisions."""

from pathlib import Path

from tidegate.adapters.domain.cache import KvCost
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.domain.steps import Measurement, Probed, Reach
from tidegate.adapters.protocol.levers import MANAGING
from tidegate.adapters.protocol.messages import AppliedAdapter, Confirmation, Hello, Knobs, Offer
from tidegate.controller.budget.ledger import bytes_for
from tidegate.controller.budget.probe_plan import Bounds, next_shape
from tidegate.controller.budget.shares import shares
from tidegate.controller.state.board import Board
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.snapshot import Identity
from tidegate.workers.spec import Address, LaunchSpec, Layout

SAMPLES = Path(__file__).parents[1] / "unit/stored"  # as releases have written them
MIB = 1 << 20
GIB = 1 << 30
CUSHION = 320 * MIB  # of an 80 GiB rank
KNOBS = Knobs(2, 2048, 8192, 512 * MIB, 2 * GIB, GIB)


def reading(available_gib, reserved_gib=10, pool="gpu:0", total_gib=80, limit_gib=None):
    held = int(reserved_gib * GIB)
    limit = limit_gib and int(limit_gib * GIB)
    return Reading("cuda", pool, int(total_gib * GIB), int(available_gib * GIB), held, held, limit)


def offer(memory, bytes_per_token=64 * 1024, page_tokens=16, context_tokens=1 << 20, **more):
    return Offer(memory, 8 * GIB, KvCost(bytes_per_token, 0, page_tokens), context_tokens, **more)


def own_gpus(*spare_gib, **more):
    """Each rank has that much beside its cushion."""
    return {r: offer(reading(gib + CUSHION / GIB, pool=f"gpu:{r}"), **more) for r, gib in enumerate(spare_gib)}


def launch_spec(**changes):
    plain = {
        "engine": "sglang",
        "model": "m",
        "served_name": "m",
        "device": "cpu",
        "layout": Layout(),
        "node_rank": 0,
        "node_addresses": ("127.0.0.1",),
        "rendezvous_port": 1,
        "listen": Address("127.0.0.1", 0),
        "python": None,
        "engine_args": (),
        "env": {},
        "adapters": (),
        "limit_bytes": None,
        "levers": MANAGING,
        "max_chunk_tokens": 2048,
        "context_tokens": None,
        "boot_timeout_s": 600,
        "log_path": "",
        "folder": "",
    }
    return LaunchSpec(**(plain | changes))


def board(layout=None, show=lambda event: None):
    return Board(Identity("chat", "sglang", "m", "manage", layout or Layout()), EventLog(show))


def confirmation(made, kv_tokens, late_bytes=0, others_bytes=0):
    """Confirm as a rank that has allocated its cache, and then `late_bytes`, while others took `others_bytes`."""
    before, taken = made.reading, bytes_for(kv_tokens, made.kv) + late_bytes
    held = before.reserved_bytes + taken
    after = Reading("cuda", before.pool, before.total_bytes, before.available_bytes - taken - others_bytes, held, held)
    return Confirmation(after, kv_tokens, made.model_context_tokens, 2048, 1)


def run_probe(measure, context_tokens, memory=None, floor_bytes=0, chunk_tokens=2048, seconds=120, **reach):
    """Run the real probe plan. `measure(shape, earlier)` runs each shape."""
    meter, measured = memory if hasattr(memory, "read") else None, []
    bounds = Bounds(chunk_tokens, seconds, reach.pop("too_large", ()), is_tight=reach.pop("is_tight", False))
    reach = Reach(context_tokens, 16, **{"requests": 1, "can_carve": bool(meter and meter.can_carve), **reach})
    while True:
        now = meter.read() if meter else memory or reading(1 << 20, total_gib=1 << 21)
        if not (shape := next_shape(measured, reach, shares({0: now}, floor_bytes)[0].free_bytes, bounds)):
            return Probed(tuple(measured), reach.requests, 0, expandable=bool(meter and meter.expandable))
        measured.append(measure(shape, measured))


def probed(cost, context_tokens, *arguments, step_s=0.01, **options):
    """Run the probe plan on an engine whose step takes `cost(chunk, prefix)` bytes."""

    def measure(shape, earlier):
        size = int(cost(shape.chunk_tokens, shape.prefix_tokens))
        return Measurement(shape, size, size, step_s)

    return run_probe(measure, context_tokens, *arguments, **options)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))


def hello(rank):
    """Of a build that lacks nothing for which `status` has a note."""
    return Hello(rank, 1, "1", tuple(AppliedAdapter(name, "a target", "a digest") for name in ("nan", "resume")))
