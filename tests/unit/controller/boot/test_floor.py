"""The `auto` floor, from the nodes' memory to the knobs of a later controller. The nodes' facts are made up."""

import json
from types import SimpleNamespace

import psutil
import pytest
import yaml
from typer.testing import CliRunner

from tests.support.samples import GIB, board, reading
from tidegate.adapters.protocol.messages import Confirmation, Hello
from tidegate.controller.boot import granting
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.cli.main import app
from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import wiring
from tidegate.controller.state import checkpoint
from tidegate.controller.state.checkpoint import History
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.service import TuningService
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.node import devices


@pytest.fixture
def resolve(model_folder, tmp_path):
    def resolved(**memory):
        config = {"model": str(model_folder), "parallel": {"tp": 2, "nodes": 2}, "memory": memory}
        (path := tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        return examine(Source(str(path)))

    return resolved


def floors_after_preflight(resolved, sizes_gib, unified):
    facts = [NodeFacts((), "1", None, gib * GIB, gib * GIB, unified, None) for gib in sizes_gib]
    group = SimpleNamespace(
        addresses=["192.0.2.1", "192.0.2.2"],
        generation=1,
        free_port=lambda: 1234,
        unreachable=lambda port: [{}, {}],
        inspect=lambda specs, check_stop: facts,
        describe=str,
    )
    launcher = Launcher(resolved, "m")
    specs = launcher.preflight(group, "cuda", Precautions(), History(), board().events, lambda: None)
    return [spec.floor_bytes for spec in specs]


@pytest.mark.parametrize(
    ("memory", "sizes_gib", "unified", "floor_gib"),
    [
        ({}, (120, 120), True, 6),
        ({"floor": "Auto"}, (60, 120), True, 6),
        ({}, (32, 32), True, 2),
        ({}, (2000, 2000), False, 2),
        ({"floor": "2GiB"}, (120, 120), True, 2),
        ({"floor": 0}, (120, 120), True, 0),
    ],
)
def test_auto_is_2_gib_or_a_twentieth_of_unified_memory_on_every_node(resolve, memory, sizes_gib, unified, floor_gib):
    assert floors_after_preflight(resolve(**memory), sizes_gib, unified) == [floor_gib * GIB] * 2


def test_a_limit_that_the_auto_floor_takes_up_is_refused_in_the_preflight(resolve):
    with pytest.raises(Refusal, match=r"a floor of 6\.00 GiB leaves nothing of a limit of 5\.00 GiB"):
        floors_after_preflight(resolve(limit="5GiB"), (120, 120), True)


@pytest.mark.parametrize("mode", ["manage", "guard", "observe"])
def test_a_controller_that_adopts_the_engine_keeps_the_floor_of_its_boot(resolve, mode):
    resolved, hellos = resolve(mode=mode), {0: Hello(0, 1, "1", ())}
    agreed = granting.decide(wiring.boot_settings(resolved, "cuda").with_floor(6 * GIB), hellos, {})
    confirmations = {0: Confirmation(reading(20), 4096, 4096, 2048, 1)}
    booted = checkpoint.Booted(hellos, {}, confirmations, None, None, 4096, None, "", capabilities=agreed)
    restored = checkpoint.loads(checkpoint.Booted, checkpoint.dumps(booted))
    tuning = TuningService(wiring.tuning_settings(resolved), board(), Pins(), Profiles())
    assert tuning.open(SimpleNamespace(generation=1), restored).control.knobs.floor_bytes == 6 * GIB


@pytest.mark.parametrize(("integrated", "floor_gib"), [(True, 6), (False, 2)])
def test_check_gives_the_floor_of_this_machine(model_folder, monkeypatch, integrated, floor_gib):
    monkeypatch.setattr(devices, "gpus", lambda env: devices.Gpus(1, integrated))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=120 * GIB))
    result = CliRunner().invoke(app, ["check", str(model_folder), "--json"])
    assert json.loads(result.stdout)["floor_bytes"] == floor_gib * GIB


def test_lessons_go_by_a_fraction_and_not_by_how_the_default_floor_is_written(resolve):
    memories = ({}, {"floor": "auto"}, {"floor": "2GiB"}, {"floor": "3GiB"}, {"fraction": 0.5}, {"fraction": 0.6})
    keys = [resolve(**memory).memory_fingerprint("cuda") for memory in memories]
    assert len(set(keys[:3])) == 1 and len(set(keys[2:])) == 4
