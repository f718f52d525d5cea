"""A real agent, started and called as an actor does it, with a stand-in for an engine."""

import dataclasses
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.samples import launch_spec
from tests.support.serve import eventually
from tidegate.workers.agent import actor, beacon, calls, detached
from tidegate.workers.agent.actor import WorkerActor
from tidegate.workers.agent.children import keep
from tidegate.workers.agent.worker import Worker
from tidegate.workers.gateway.directions import Directions, Gate
from tidegate.workers.node import network
from tidegate.workers.runtimes.process import kill_all
from tidegate.workers.runtimes.reaper import is_alive
from tidegate.workers.spec import Address, LaunchError, Layout

HOST = "127.0.0.1"
ENGINE = "import os, time; print(os.environ.get('CUDA_VISIBLE_DEVICES'), flush=True); time.sleep(600)"


@pytest.fixture
def key():
    name = uuid.uuid4().hex
    yield detached.key_of(name, "192.0.2.1:6379")
    kill_all(detached.of_deployment(name))


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/__init__.py").touch()
    (tmp_path / "sglang/launch_server.py").write_text(ENGINE)
    listen, log_path = Address(HOST, network.free_port()), str(tmp_path / "engine.log")
    return launch_spec(python=sys.executable, env={"PYTHONPATH": str(tmp_path)}, listen=listen, log_path=log_path)


def serving(key, spec):
    """Return the agent, the pids of its engine and its gateway, and the gateway's address."""
    first, listen = WorkerActor(key, 0), Address(HOST, network.free_port())
    agent = first.ensure_agent(HOST)
    first.call_node("assign", [0])
    (engine,) = first.call("start", spec)
    gateway_pid = eventually(lambda: first.call("direct_gateway", Directions(Gate.HOLDING, listen)).pid)
    return agent, [engine.session, gateway_pid], listen


def test_actors_that_start_at_once_share_one_agent_that_is_no_child_of_theirs(key):
    with ThreadPoolExecutor() as pool:
        (agent,) = set(pool.map(lambda index: WorkerActor(key, index).ensure_agent(HOST), range(3)))
    assert beacon.read(agent.beacon) == agent.id
    assert psutil.Process() not in psutil.Process(agent.pid).parents()
    eventually(lambda: len(detached.running(key.__eq__)) == 1)


@pytest.mark.parametrize("end", ["kill", "terminate", "dismiss"])
def test_nothing_outlives_the_agent_however_it_ends(key, spec, end):
    agent, pids, listen = serving(key, spec)
    if end == "dismiss":
        calls.call_if_there(key, "dismiss")
    else:
        getattr(psutil.Process(agent.pid), end)()
    eventually(lambda: not any(map(is_alive, [agent.pid, *pids])))
    eventually(lambda: not network.answers(f"http://{listen}/health", errors_too=True))
    with pytest.raises(calls.AgentGone):
        WorkerActor(key, 0).call("free_port")


def test_a_worker_that_has_moved_away_is_ended_with_its_gateway(key, spec):
    agent, pids, listen = serving(key, spec)
    assert not calls.call_if_there(key, "dismiss", "another agent's id") and all(map(is_alive, pids))
    WorkerActor(key, 1).call_node("assign", [1])
    assert is_alive(agent.pid) and not any(map(is_alive, pids))
    network.try_bind(listen)
    with pytest.raises(LaunchError, match="does not have worker 0"):
        WorkerActor(key, 0).call("free_port")


def test_ray_can_send_a_call_to_a_node_that_has_no_tidegate(key):
    import ray.cloudpickle

    from tidegate.controller.cluster import agents

    agent = WorkerActor(key, 0).ensure_agent(HOST)
    sent = ray.cloudpickle.dumps((agents.calls.call_if_there, key, "dismiss"))
    script = "import pickle, sys; sys.modules['tidegate'] = None; f, *a = pickle.load(sys.stdin.buffer); print(f(*a))"
    assert subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True).stdout == b"True\n"
    eventually(lambda: not is_alive(agent.pid))


def test_an_engine_gets_the_gpus_of_its_own_actor(key, spec, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    WorkerActor(key, 1).ensure_agent(HOST)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    serving(key, spec)
    assert eventually(lambda: WorkerActor(key, 0).call("logs", 10))[-1] == "2,3"


def test_a_relaunch_keeps_its_gpus_though_a_new_ray_names_others(key, spec, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    serving(key, spec)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (engine,) = WorkerActor(key, 0).call("start", dataclasses.replace(spec, generation=2))
    assert eventually(lambda: psutil.Process(engine.session).environ().get("CUDA_VISIBLE_DEVICES")) == "1"


def test_a_container_on_the_hosts_network_gets_no_answer_though_it_has_the_same_user(key):
    agent = WorkerActor(key, 0).ensure_agent(HOST)
    script = (
        "import pickle, socket, sys; link = socket.socket(socket.AF_UNIX); link.connect('\\0' + sys.argv[1]); "
        "print('connected', flush=True); link.sendall(pickle.dumps((None, 'dismiss', ()))); print(len(link.recv(99)))"
    )
    as_root = ["--map-root-user"] if os.getuid() else []
    command = ["unshare", *as_root, "--pid", "--fork", sys.executable, "-c", script, calls.socket_name(key)[1:]]
    assert subprocess.run(command, capture_output=True, text=True).stdout in ("connected\n", "connected\n0\n")
    assert not calls.call_if_there(key, "dismiss", "another agent's id") and is_alive(agent.pid)


def test_a_frozen_agent_is_replaced_and_takes_its_children_along(key, spec, monkeypatch):
    agent, pids, _ = serving(key, spec)
    psutil.Process(agent.pid).suspend()
    monkeypatch.setattr(actor, "FROZEN_S", 2)
    assert WorkerActor(key, 0).ensure_agent(HOST).id != agent.id
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_later_nodes_engine_is_in_use_only_while_the_first_nodes_runs(spec):
    worker = Worker()
    with network.listen_on(Address(HOST, 0)) as rendezvous:
        places = {"node_addresses": (HOST, HOST), "rendezvous_port": rendezvous.getsockname()[1]}
        worker.start(dataclasses.replace(spec, layout=Layout(tp=2, nodes=2), node_rank=1, **places))
        in_use = [worker.is_in_use()]
    in_use.append(worker.is_in_use())
    worker.close()
    assert in_use == [True, False]


def test_an_error_in_one_childs_rule_ends_no_other_and_is_told_once(capsys):
    class Child:
        ticks, has_ended = 0, False

        def __init__(self, fails):
            self.fails = fails

        def tend(self):
            self.ticks += 1
            if self.fails:
                raise OSError(12, "Cannot allocate memory")

        def end(self):
            self.has_ended = True

    children = [Child(fails=True), Child(fails=False)]
    assert keep(children, lambda: 7 if children[1].ticks == 3 else None) == 7
    assert all(child.has_ended for child in children) and capsys.readouterr().err.count("Cannot allocate") == 1
