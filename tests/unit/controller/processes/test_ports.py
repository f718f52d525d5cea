"""Which ports deployments get on a machine that they share."""

import dataclasses
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripts import ROOT
from tidegate.controller.config.loading import parse_config
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import ports
from tidegate.controller.state import leases

USUAL, SECOND, THIRD = ([8000 + step, 50051 + step, 9400 + step] for step in range(3))


def test_one_deployment_at_a_time_has_the_usual_ports_whatever_ran_before(machine):
    assert {key: address.port for key, address in parse_config({"model": "m"}).listeners.items()} == leases.USUAL_PORTS
    for name in ("chat", "code", "chat"):
        assert machine.start(name) == USUAL
        assert machine.running[name].document == machine.document(name)
        machine.end(name)
    assert machine.notes == []


@pytest.mark.parametrize("order", [("chat", "code"), ("code", "chat")])
def test_each_keeps_its_ports_in_whichever_order_they_come_back(machine, order):
    first = {name: machine.start(name) for name in ("chat", "code")}
    assert first == {"chat": USUAL, "code": SECOND}
    assert machine.notes[0] == "listen gets port 8001, now and at later starts, since 8000 is chat's"
    machine.end(*order)
    assert {name: machine.start(name) for name in order} == first


@pytest.mark.parametrize("ended", ["chat", "code"])
def test_a_new_one_does_not_take_the_place_of_one_that_is_restarting(machine, ended):
    first = {name: machine.start(name) for name in ("chat", "code")}
    machine.end(ended)
    assert machine.start("new") == THIRD and machine.start(ended) == first[ended]


def test_the_usual_ports_pass_to_another_model_only_with_a_note_once_none_runs(machine):
    for name in ("chat", "code"):
        machine.start(name)
    machine.end("chat", "code")
    assert machine.start("new") == USUAL and "port 8000 last served chat" in machine.notes[-1]
    assert machine.start("chat") == THIRD and machine.start("code") == SECOND


def test_a_service_keeps_its_ports_while_it_is_stopped(machine):
    machine.start("chat")
    machine.end("chat")
    leases.service_file("chat").parent.mkdir()
    leases.service_file("chat").touch()
    assert machine.start("new") == SECOND and machine.start("chat") == USUAL


def test_a_port_that_is_set_stays_and_only_the_others_make_way(machine):
    machine.start("chat")
    assert machine.start("recipe", listen="0.0.0.0:8000") == [8000, 50052, 9401]
    assert machine.start("odd", metrics={"listen": 8001}) == [8002, 50053, 8001]
    machine.end("recipe", "odd", "chat")
    assert machine.start("chat") == USUAL


def test_a_neighbour_with_ports_of_its_own_changes_nothing(machine):
    machine.start("own", listen=7000, admin={"listen": 7001}, metrics={"listen": 7002})
    machine.start("chat")
    machine.end("chat")
    assert machine.start("code") == USUAL


def test_another_program_on_the_endpoints_port_is_left_for_the_preflight_to_name(machine):
    machine.busy_ports += [8000, 8001]
    assert machine.start("chat") == USUAL and machine.start("code") == [8002, 50052, 9401]
    machine.end("code")
    machine.busy_ports += [8002]
    assert machine.start("code") == [8002, 50052, 9401]


def test_another_users_deployment_is_known_by_its_admin_port(machine):
    machine.busy_ports += [50051]
    assert machine.start("chat") == SECOND


def test_only_a_listener_that_loopback_reaches_makes_a_port_busy():
    with (
        socket.create_server(("127.0.0.1", 0)) as local,
        socket.create_server(("0.0.0.0", 0)) as everywhere,
        socket.create_server(("127.0.0.2", 0)) as elsewhere,
        socket.create_connection(local.getsockname()) as client,
    ):
        busy = [end.getsockname()[1] in leases.busy_ports() for end in (local, everywhere, elsewhere, client)]
    assert busy == [True, True, False, False]


def test_no_free_port_is_refused(machine):
    machine.start("chat")
    machine.busy_ports += range(8001, 8064)
    with pytest.raises(Refusal, match="listen: every port from 8001 to 8063 is taken"):
        machine.start("code")


def test_a_second_start_of_one_that_runs_leaves_its_lease(machine):
    machine.start("chat")
    before = leases.read_leases()
    machine.start("chat", listen=7000)
    assert leases.read_leases() == before


def test_those_that_start_at_once_get_different_ports(machine):
    def start(name):
        resolved = examine_document(machine.document(name), machine.folder)
        return ports.assign(resolved, machine.folder, print).config.listen.port

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(start, "abcdefgh")) == list(range(8000, 8008))


def test_an_apply_keeps_an_assigned_port_and_assigns_one_for_a_key_that_it_drops(machine):
    machine.start("chat")
    machine.start("code", listen=7000)
    wanted, running = parse_config(machine.document("code")), machine.running["code"]
    assigned = ports.kept(wanted, running)
    assert list(assigned.values()) == SECOND
    applied = dataclasses.replace(running, document=ports.filled(machine.document("code"), assigned))
    ports.renew(applied, machine.folder, assigned)
    machine.busy_ports += SECOND
    assert ports.kept(wanted, applied) == assigned


@pytest.mark.parametrize("content", ["{", '{"version": 1, "leases": [{}]}', "[]"])
def test_a_damaged_file_keeps_nothing_from_serving(machine, content):
    leases.file().parent.mkdir(parents=True)
    leases.file().write_text(content)
    assert machine.start("chat") == USUAL and machine.start("code") == SECOND


def test_leases_of_version_1_are_read(machine):
    leases.file().parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/unit/stored/leases-v1.json", leases.file())
    (lease,) = leases.read_leases()
    assert (lease.name, lease.is_held, lease.assigned_ports) == ("code", False, {"listen": 8001})
