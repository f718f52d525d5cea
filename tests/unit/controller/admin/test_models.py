"""What the admin API, the metrics and the commands show of `models`."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from tests.support.serve import run_tidegate
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin.client import Target, admin_client, as_json
from tidegate.controller.admin.metrics import make_registry
from tidegate.controller.admin.server import admin_server
from tidegate.controller.cli import render
from tidegate.controller.config.credentials import Credentials
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import Refusal
from tidegate.controller.fleet.roster import Roster, state_of
from tidegate.controller.processes import wiring
from tidegate.controller.processes.model_changes import ModelChanges
from tidegate.controller.state.board import Board
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.snapshot import Site
from tidegate.controller.tuning.pins import Pins
from tidegate.workers.gateway.directions import GatewayView, ModelView
from tidegate.workers.node.network import free_port
from tidegate.workers.spec import Address

STATES = {"big": "ready", "small": "idle", "bad": "failed"}


@pytest.fixture
def deployment(model_folder):
    entries = [{"name": "big", "replicas": 2}, {"name": "small", "start": "on_demand"}, {"name": "bad"}]
    document = {"models": [entry | {"model": str(model_folder)} for entry in entries]}
    resolved, roster = examine_document(document, model_folder), Roster()

    def board_of(number, state):
        board = Board(wiring.identity_in_fleet(resolved.of_replica(number), ""), EventLog(lambda _: None))
        board.post(state=state, detail=f"it is {state}", is_idle=state == "idle")
        return board

    front = board_of(0, "ready")
    front.post(site=Site(("node",), "http://node:8000"), gateway=GatewayView(1, models=(ModelView("small", 3, 3, 7),)))
    roster.others = {
        number: SimpleNamespace(board=board_of(number, STATES[entry.model_name]), commands=Commands(), pins=Pins())
        for entry in resolved.entries
        for number in entry.numbers
    }
    return SimpleNamespace(document=document, resolved=resolved, front=front, roster=roster)


def test_the_status_is_of_all_models_or_of_one_and_the_budget_needs_a_name(deployment):
    listen = Address("127.0.0.1", free_port())
    with admin_server(listen, Credentials(), deployment.front, Commands(), None, deployment.roster):
        with admin_client(Target(str(listen))) as client:
            whole, big = (as_json(client.GetStatus(pb.GetStatusRequest(model=name))) for name in ("", "big"))
        for name, problem in (("", "name one with --model: big, small, bad"), ("x", "no model x; known: big, ")):
            with pytest.raises(Refusal, match=problem), admin_client(Target(str(listen))) as client:
                client.GetBudget(pb.GetBudgetRequest(model=name))
    assert {model["name"]: model["state"] for model in whole["models"]} == STATES
    lines = [" ".join(line.split()) for line in render.status(whole).splitlines()]
    assert lines[0] == "models is ready: 1 of 3 models serving at http://node:8000"
    assert "small idle on demand 0 of 1 0 0 0 3" in lines and "bad: it is failed" in lines
    assert (big["endpoint"], [replica["number"] for replica in big["replicas"]]) == ("http://node:8000", [0, 1])


def test_a_failed_model_is_missed_in_the_metrics_and_an_idle_one_is_not(deployment):
    lines = generate_latest(make_registry(deployment.front, deployment.roster)).decode().splitlines()
    assert [line for line in lines if line.startswith(("tidegate_replica_ready", "tidegate_wanted"))] == [
        'tidegate_wanted_replicas{deployment="models"} 3.0',
        'tidegate_replica_ready{deployment="models",model="big",replica="0"} 1.0',
        'tidegate_replica_ready{deployment="models",model="big",replica="1"} 1.0',
        'tidegate_replica_ready{deployment="models",model="bad",replica="0"} 0.0',
    ]
    assert 'tidegate_model_held_requests{deployment="models",model="small"} 3.0' in lines
    assert 'tidegate_generation{deployment="models",model="big",replica="1"} 0.0' in lines


def test_the_deployment_is_ready_while_a_model_serves_or_would_boot(deployment):
    snapshots = deployment.roster.snapshots(deployment.front.snapshot)
    down = {
        n: dataclasses.replace(now, state="restarting") if n and now.state == "ready" else now
        for n, now in snapshots.items()
    }
    assert state_of(down) == "ready"
    assert state_of({number: now for number, now in down.items() if not now.is_idle}) == "restarting"


@pytest.mark.parametrize(("index", "restarts", "pauses"), [(0, True, False), (1, False, False), (2, True, True)])
def test_an_apply_says_whether_the_changed_model_restarts_and_whether_its_requests_wait(
    deployment, index, restarts, pauses
):
    models = [
        entry | ({"env": {"A": "1"}} if at == index else {}) for at, entry in enumerate(deployment.document["models"])
    ]
    new = examine_document({"models": models}, deployment.resolved.folder)
    plan = ModelChanges().plan(deployment.resolved, new, deployment.roster.others, "cuda")
    assert (plan.restarts, plan.pauses, bool(plan.notes)) == (restarts, pauses, not restarts)


def test_check_tells_of_each_model(deployment, tmp_path):
    (config := tmp_path / "models.json").write_text(json.dumps(deployment.document))
    done = run_tidegate("check", config)
    assert done.returncode == 0 and [line.split()[1] for line in done.stdout.splitlines()[::2]] == list(STATES)
