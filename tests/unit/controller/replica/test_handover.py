"""What a controller leaves for the next."""

import dataclasses
import hashlib
import inspect
import json
import typing

import pytest

from tests.support.samples import SAMPLES, board
from tests.support.simulation import Simulation
from tidegate.adapters.protocol.messages import Message
from tidegate.controller.budget import reports
from tidegate.controller.config.resolved import ResolvedConfig, examine
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.replica.handover import CHECKPOINT_KEY, Handover, LaunchSettings
from tidegate.controller.state import checkpoint
from tidegate.controller.state.checkpoint import PROTOCOL, Booted, Checkpoint, History, Placed
from tidegate.controller.state.incidents import Incident
from tidegate.controller.state.run_folder import RunFolder
from tidegate.controller.tuning.pins import Pins
from tidegate.workers.agent.actor import WorkerActor
from tidegate.workers.agent.node import Node
from tidegate.workers.agent.worker import Worker
from tidegate.workers.gateway.directions import Directions, GatewayView
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import Address, AgentHandle, EngineHandle, LaunchSpec, NodeRecord, WorkerView


def test_the_protocol_number_goes_up_when_what_it_covers_changes():
    shapes = {}

    def visit(kind):
        if (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")) and kind.__name__ not in shapes:
            hints = typing.get_type_hints(kind)
            shapes[kind.__name__] = [kind.__module__, *hints]
            list(map(visit, hints.values()))
        list(map(visit, typing.get_args(kind)))

    list(
        map(
            visit,
            [*Message.kinds.values(), Checkpoint, Booted, LaunchSpec, WorkerView, NodeFacts, Directions, GatewayView],
        )
    )
    visit(NodeRecord)
    methods = {**vars(Worker), **vars(Node), **vars(WorkerActor)}
    calls = {name: [*inspect.signature(call).parameters] for name, call in methods.items() if name[0] != "_"}
    digest = hashlib.sha256(repr(sorted({**shapes, **calls}.items())).encode()).hexdigest()[:12]
    assert (PROTOCOL, digest) == (19, "a25f374c7095"), "raise PROTOCOL, and put both here"


class Workers:
    """Stands in for a reservation. `silences` is how many times in a row no worker answers."""

    def __init__(self, silences=0):
        self.memos, self.silences, self.placed = {}, silences, Placed()

    def remember(self, key, version, memo):
        self.memos[key] = json.loads(json.dumps([version, memo]))

    remember_in_first = remember

    def resume(self, placed):
        self.placed = placed

    def recall(self, key):
        self.silences -= 1
        return ([], True) if self.silences >= 0 else ([self.memos[key]] if key in self.memos else [], False)


def handover(workers, folder, posted=None, pins=None, **settings):
    return Handover(LaunchSettings(settings, Secrets()), workers, RunFolder(folder), posted or board(), pins or Pins())


def test_the_next_controller_gets_everything_from_json_even_with_no_disk_and_after_a_silence(tmp_path):
    sim, workers, waits = Simulation(8192), Workers(silences=3), []
    incident = Incident(1.5, 1, "died", "caf\udce9", sim.board.snapshot.failed_ranks())
    sim.board.post(history=(history := History("cuda", 2, True, True, 1, incidents=(incident,))))
    sim.board.events.add("set", "pinned")
    (pins := Pins()).update({"chunk_tokens": 512}, ["floor_bytes"])
    first = handover(workers, tmp_path / "gone", sim.board, pins)
    first.engines = (("192.0.2.1", EngineHandle("host", 7, 99)),)
    placed = workers.placed = Placed([{"GPU": 2.0}], (AgentHandle("a", 5, Address("192.0.2.1", 1)),))
    first.save()
    workers.placed = Placed()
    first.save_boot(2, booted := dataclasses.replace(sim.booted, report=reports.load(SAMPLES / "boot-report-v2.json")))

    second = handover(workers, tmp_path / "gone", posted := board(), restored := Pins())
    assert second.restore(lambda: waits.append(1)) and len(waits) == 3
    assert (posted.snapshot.history, posted.events.all()) == (history, sim.board.events.all())
    assert (second.engines, restored.values) == (first.engines, {"chunk_tokens": 512, "floor_bytes": None})
    assert (second.restore_boot(2), second.restore_boot(3)) == (booted, None) and workers.placed == placed


@pytest.mark.parametrize(
    ("memo", "message"),
    [
        (
            {"protocol": 1},
            f"protocol 1, and this release speaks {PROTOCOL}\n  to upgrade, stop it",
        ),
        ({"protocol": PROTOCOL, "checkpoint": "{}"}, "cannot be read"),
        ({"protocol": PROTOCOL, "settings": {"model": "old"}}, "model: old is running, and not set is asked for"),
    ],
)
def test_what_another_release_or_config_has_left_is_refused_and_left_running(memo, message, tmp_path):
    workers = Workers()
    workers.memos[CHECKPOINT_KEY] = (1, {"settings": {}, "secrets": [], "on_trial": False} | memo)
    with pytest.raises(Refusal, match=message) as refusal:
        handover(workers, tmp_path).restore(print)
    assert "It is left as it is. `tidegate stop --name chat`" in str(refusal.value)


def test_a_file_that_may_be_out_of_date_does_not_stand_in_for_silent_workers(tmp_path):
    first = handover(workers := Workers(silences=2), tmp_path, posted := board())
    first.save()
    stale = (tmp_path / "checkpoint.json").read_text()
    posted.post(history=History("cuda", 1, has_served=True, serving=True))
    first.save()
    (tmp_path / "checkpoint.json").write_text(stale)
    assert handover(workers, tmp_path, successor := board()).restore(print) and successor.snapshot.history.serving


def test_a_resolved_config_is_left_whole_and_the_workers_get_only_their_own_secrets(model_folder, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-shell")
    monkeypatch.setenv("TIDEGATE_ADMIN_TOKEN", "sixteen-letters-or-more")
    (model_folder / "a.py").write_bytes(b"# coding: latin-1\ninstall = '\xe9'\n")
    config = "model: .\nmemory: {kv: 1000 tokens}\nenv: {HF_TOKEN: hf_abcdef}\nadapters: [{file: a.py, module: m}]"
    (model_folder / "chat.yaml").write_text(config)
    resolved = examine(Source(str(model_folder / "chat.yaml"))).require_sound()
    restored = checkpoint.loads(ResolvedConfig, checkpoint.dumps(resolved))
    assert restored == resolved and restored.fingerprint("cpu", "1") == resolved.fingerprint("cpu", "1")
    assert resolved.launch_secrets.values == {"hf_abcdef"}
