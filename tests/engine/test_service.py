"""Two deployments or services on one machine, with no port set. The machine's systemd is emulated."""

import json
import os
import subprocess
import uuid

import pytest
import yaml

from tests.support import systemd
from tests.support.namespaces import Client as SshClient
from tests.support.serve import (
    BOOT_TIMEOUT_S,
    MARK,
    TIDEGATE,
    Endpoint,
    eventually,
    marked,
    require_isolation,
    run_tidegate,
)
from tidegate.workers.node import network
from tidegate.workers.runtimes.process import kill_all

pytestmark = pytest.mark.engine


class Machine:
    def __init__(self, folder, document):
        require_isolation()
        self.home, self.document, self._mark = folder / "a home's 100% $HOME", document, uuid.uuid4().hex
        self.home.mkdir()
        self.env = os.environ | {"HOME": str(self.home), MARK: self._mark, "SPT_NOENV": "1"}
        self.env["PATH"] = f"{systemd.stand_ins(folder / 'bin')}:{os.environ['PATH']}"
        self.env.pop("XDG_CONFIG_HOME", None)

    def write(self, name, **changes):
        document = self.document | {"name": name, "engine_args": f"--served-model-name {name}"} | changes
        (self.home / f"{name}.yaml").write_text(yaml.safe_dump(document))
        return self.home / f"{name}.yaml"

    def tidegate(self, *words, **variables):
        return run_tidegate(*words, env=self.env | variables)

    def systemctl(self, *words):
        return subprocess.check_output(["systemctl", *words], env=self.env, text=True).strip()

    def processes(self):
        return marked(self._mark)

    def end_all(self):
        while left := self.processes():
            kill_all(left)


@pytest.fixture
def machine(tmp_path, tiny_llama, sglang_python):
    small = {"probe": False, "kv": "4096 tokens"}
    machine = Machine(tmp_path, {"model": tiny_llama, "python": sglang_python, "memory": small})
    yield machine
    machine.end_all()
    for log in machine.home.glob(".local/state/tidegate/*/serve.log"):
        print(log, log.read_text(), sep="\n")


def model_at(port):
    endpoint = Endpoint()
    endpoint.listen = f"127.0.0.1:{port}"
    eventually(lambda: network.answers(f"http://{endpoint.listen}/ready"), BOOT_TIMEOUT_S, 0.5)
    endpoint.model = endpoint.request("/v1/models")["data"][0]["id"]
    assert len(endpoint.greedy([5, 6, 7], 4)) == 4
    return endpoint.model


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_each_comes_back_on_its_own_ports_in_any_order_with_what_was_last_applied(machine):
    for name in ("chat", "code"):
        done = machine.tidegate("service", "install", machine.write(name))
        assert done.returncode == 0 and "It serves" in done.stdout, done.stdout + done.stderr
    assert "listen gets port 8001" in done.stdout and [model_at(8000), model_at(8001)] == ["chat", "code"]
    unsure = machine.tidegate("stop")
    assert unsure.returncode == 2 and "--name chat" in unsure.stderr and "--name code" in unsure.stderr

    changed = machine.write("code", engine_args="--served-model-name ${SERVED}")
    refused = machine.tidegate("service", "install", changed, SERVED="coder")
    assert refused.returncode == 2 and "--served-model-name code -> --served-model-name coder" in refused.stderr
    applied = machine.tidegate("apply", changed, SERVED="coder")
    assert applied.returncode == 0 and "listen" not in applied.stdout, applied.stderr
    changed.unlink()

    machine.end_all()
    machine.systemctl("start", "tidegate-code.service")
    assert model_at(8001) == "coder" and not network.answers("http://127.0.0.1:8000/health", errors_too=True)
    assert json.loads(machine.tidegate("status", "--json").stdout)["name"] == "code"
    machine.systemctl("boot")
    assert model_at(8000) == "chat"

    assert machine.tidegate("stop", "--name", "chat").returncode == 0
    eventually(lambda: machine.systemctl("show", "tidegate-chat.service") == "dead")
    assert systemd.journal(machine.home).endswith("tidegate-chat.service has ended with 0\n")
    assert model_at(8001) == "coder"
    for name in ("chat", "code"):
        assert machine.tidegate("service", "remove", "--name", name).returncode == 0
    eventually(lambda: not machine.processes(), 10)
    assert systemd.units_in(machine.home) == [] and not systemd.lingers(machine.home)


@pytest.mark.slow
def test_this_machine_may_be_the_first_host(machine, tmp_path):
    machine.env |= {"PATH": f"{SshClient(tmp_path / 'ssh').bin}:{machine.env['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
    for outcome in ("It serves", "runs on undisturbed"):
        done = machine.tidegate("service", "install", machine.write("chat"), "--hosts", "127.0.0.1")
        assert done.returncode == 0 and outcome in done.stdout, done.stdout + done.stderr
    assert model_at(8000) == json.loads(machine.tidegate("status", "--json").stdout)["name"] == "chat"
    assert "is installed on 127.0.0.1" in machine.tidegate("service", "install", machine.write("chat")).stderr
    assert machine.tidegate("service", "remove").stdout == "Removed the service chat.\n"
    assert not [*machine.home.glob(".config/systemd"), *machine.home.glob(".local/state/tidegate/.services")]
    eventually(lambda: not machine.processes(), 10)


@pytest.mark.slow
def test_two_that_start_at_once_are_told_apart_by_name(machine):
    def status(*words):
        return json.loads(machine.tidegate("status", "--json", *words).stdout or "{}")

    serves = {
        name: subprocess.Popen([*TIDEGATE, "serve", machine.write(name)], env=machine.env, start_new_session=True)
        for name in ("chat", "code")
    }
    for name in serves:
        assert eventually(lambda name=name: status("--name", name), every_s=1)["name"] == name
    unsure = machine.tidegate("stop")
    assert unsure.returncode == 2 and "127.0.0.1:8000" in unsure.stderr and "127.0.0.1:8001" in unsure.stderr
    assert machine.tidegate("stop", "--name", "chat").returncode == serves["chat"].wait(60) == 0
    assert status()["name"] == "code" and "stopped" in machine.tidegate("events", "--name", "chat").stdout
    assert machine.tidegate("stop").returncode == serves["code"].wait(60) == 0


def test_a_port_that_is_set_and_taken_fails_the_install_and_leaves_no_service(machine):
    with network.listen_on(network.Address("127.0.0.1", 50077)):
        done = machine.tidegate("service", "install", machine.write("chat", admin={"listen": 50077}))
    assert done.returncode == 1 and "admin.listen: cannot listen on 127.0.0.1:50077" in done.stdout
    assert systemd.units_in(machine.home) == [] and not systemd.lingers(machine.home)
    eventually(lambda: not machine.processes(), 10)
