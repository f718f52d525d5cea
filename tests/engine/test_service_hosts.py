"""`tidegate service` on two emulated hosts, whose systemd is emulated too."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import systemd
from tests.support.namespaces import PLAIN_PATH
from tests.support.serve import BOOT_TIMEOUT_S, IN_ENGINE, TIDEGATE, Endpoint, eventually, launchers, run_tidegate
from tests.support.ssh_hosts import CABLED, SWITCHED, Launched, SshHosts
from tidegate.workers.node import network
from tidegate.workers.runtimes.process import kill_all

pytestmark = pytest.mark.engine
KEY = "k%h$HOME'\\x41-of-the-team"
PROMPT = [5, 6, 7]


class Installed(Endpoint):
    """The hosts, the operator's own machine, and a client with the key."""

    listen = f"{SWITCHED[0]}:8000"

    def __init__(self, hosts, folder, document):
        self.hosts, self.file, self.document, self.model = hosts, folder / "chat.yaml", document, document["model"]
        self.env = hosts.env | {"TEAM_KEY": KEY, "XDG_STATE_HOME": str(folder / "state")}
        self.use_key(KEY)

    def use_key(self, key):
        self.headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}

    def command(self, *words, **changes):
        self.file.write_text(yaml.safe_dump(self.document | changes))
        return [*words, self.file, "--hosts", self.hosts.names]

    def tidegate(self, *words):
        return run_tidegate(*words, env=self.env)

    def on(self, index, line):
        name = self.hosts.names.split(",")[index]
        return subprocess.run(["ssh", name, line], env=self.env, capture_output=True, text=True, check=True).stdout

    def on_first(self, *words, variables=()):
        (program,) = self.hosts.first.home.glob(".cache/tidegate/hosts/*/bin/tidegate")
        return self.on(0, shlex.join(["env", *variables, str(program), *words]))

    def cut_power(self, index):
        host = self.hosts.both[index]
        while left := host.processes():
            for process in left:  # or the guards would clear up
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGSTOP)
            kill_all(left)

    def await_answer(self):
        eventually(lambda: network.answers(f"http://{self.listen}/ready"), BOOT_TIMEOUT_S, 0.5)
        return self.greedy(PROMPT, 4)

    def leftovers(self):
        patterns = (".config/systemd", ".local/state/tidegate/.services", "emulated-systemd/lingers")
        files = [path for host in self.hosts.both for pattern in patterns for path in host.home.glob(pattern)]
        eventually(lambda: not any(host.processes() for host in self.hosts.both), 20)
        return [*files, *self.file.parent.glob("state/tidegate/.services")]


@pytest.fixture
def installed(tmp_path, tiny_llama, sglang_python):
    paths = [f"{systemd.stand_ins(tmp_path / 'bin')}:{PLAIN_PATH}"] * 2
    document = {
        "name": "chat",
        "model": tiny_llama,
        "python": sglang_python,
        "parallel": {"tp": 2},
        "listen": "0.0.0.0:8000",
        "memory": {"probe": False, "kv": "4096 tokens"},
        "engine_args": "--api-key ${TEAM_KEY}",
    }
    shared = [tmp_path, tiny_llama, Path(sglang_python).parents[1]]
    (operators := tmp_path.with_name(f"{tmp_path.name}-operator")).mkdir()  # the hosts do not see this
    with SshHosts(tmp_path / "hosts", shared, paths=paths) as hosts:
        yield Installed(hosts, operators, document)
        for host in hosts.both:
            for log in (*host.home.glob("emulated-systemd/journal"), *host.home.glob(".local/state/*/*/serve.log")):
                print(log, log.read_text(), sep="\n")


@pytest.mark.slow
def test_after_a_power_cut_the_units_alone_bring_serving_back_and_remove_leaves_nothing(installed):
    hosts = installed.hosts
    command = [*TIDEGATE, *installed.command("service", "install")]
    with subprocess.Popen(command, env=installed.env, stdout=subprocess.PIPE, text=True) as install:
        assert any("connecting to Ray" in line for line in install.stdout)
        install.terminate()  # which spares this test a boot
        assert "The service stays" in install.stdout.read()
    for host in hosts.both:
        (unit,) = systemd.units_in(host.home)
        assert systemd.verify(unit) == "" and "of-the-team" not in unit.read_text() and systemd.lingers(host.home)
    installed.file.unlink()

    for index in (0, 1):
        installed.cut_power(index)
    installed.on(1, "systemctl boot")
    eventually(lambda: systemd.journal(hosts.second.home).count("Waiting for the first host") == 2)
    installed.on(0, "systemctl boot")
    assert len(installed.await_answer()) == 4
    assert not [process for host in hosts.both for process in host.processes("of-the-team")]
    installed.use_key("another")
    assert installed.refusal(PROMPT)[0] == 401

    removed = installed.tidegate("service", "remove")
    assert (removed.returncode, removed.stdout) == (0, "Removed the service chat.\n"), removed.stderr
    assert installed.leftovers() == []


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_what_was_last_applied_outlasts_a_reboot_of_either_host_and_a_stop_stays(installed, tmp_path):
    hosts, keys = installed.hosts, installed.file.with_name("keys.yaml")
    keys.write_text("first: key-number-one")
    installed.document |= {"gateway": {"api_keys_file": "keys.yaml"}}
    hosts.env = installed.env
    with Launched(hosts, installed.command()[0]) as by_hand:
        expected = installed.await_answer()
        ranks = by_hand.json("status")["ranks"]
        for _ in range(2):
            done = installed.tidegate(*installed.command("service", "install"))
            assert done.returncode == 0 and "runs on undisturbed" in done.stdout, done.stderr
        assert [rank["pid"] for rank in by_hand.json("status")["ranks"]] == [rank["pid"] for rank in ranks]

        spy = {"file": str(IN_ENGINE / "sglang_spy.py"), "module": "sglang.srt.model_executor.model_runner"}
        installed.command(adapters=[spy], env={"SPY_FOLDER": str(tmp_path), "SPY_SECRET": "-"})
        assert installed.tidegate("apply", installed.file).returncode == 0
        keys.write_text("second: key-number-two")
        installed.use_key("key-number-two")
        eventually(lambda: "key-number-two" in installed.on(0, "cat /tmp/tidegate-*/files/*/keys.yaml"))

    old_engine = launchers(hosts.second.processes())
    installed.cut_power(0)
    for folder in Path(f"/proc/{hosts.first.pid}/root/tmp").glob("tidegate-*"):
        shutil.rmtree(folder)
    installed.on(0, "systemctl boot")
    assert installed.await_answer() == expected and not set(old_engine) & set(hosts.second.processes())
    assert "sglang_spy.py" in installed.on_first("status")
    installed.use_key("key-number-one")
    assert installed.refusal(PROMPT)[0] == 401
    installed.use_key("key-number-two")

    installed.cut_power(1)
    installed.on(1, "systemctl boot")
    eventually(lambda: json.loads(installed.on_first("status", "--json"))["generation"] > 1, 300, 2)
    assert installed.await_answer() == expected

    for index in (0, 1):
        installed.cut_power(index)
    hosts.first.ip(f"address del {CABLED[0]}/24 dev fast")
    installed.on(0, "systemctl boot")
    eventually(lambda: f"Waiting for this host's address {CABLED[0]}" in systemd.journal(hosts.first.home))
    hosts.first.plug("fast", CABLED[0])
    eventually(lambda: not hosts.first.processes("service.starting") and hosts.first.processes("/raylet/raylet"))
    eventually(lambda: f"waiting for Ray on {CABLED[1]}" in installed.on_first("status"), 120, 1)
    installed.on(1, "systemctl boot")
    assert installed.await_answer() == expected

    assert "next reboot" in installed.on_first("stop")
    eventually(lambda: not any(host.processes("ray") or host.processes("hosts.agent") for host in hosts.both), 15)
    assert installed.on(0, "systemctl --user show tidegate-chat.service") == "dead\n"
    eventually(lambda: hosts.second.processes("service.starting"))

    files = [next(host.home.glob(".local/state/tidegate/.services/*.json")) for host in hosts.both]
    before = [file.read_text() for file in files]
    failed = installed.tidegate(*installed.command("service", "install", engine_args="--no-such-flag"))
    assert failed.returncode == 1 and "--no-such-flag" in failed.stdout and "is as it was" in failed.stderr
    assert [file.read_text() for file in files] == before
    assert installed.tidegate("service", "remove").returncode == 0 and installed.leftovers() == []


@pytest.mark.slow
def test_one_host_that_cannot_linger_leaves_all_as_they_were(installed):
    (installed.hosts.second.home / "emulated-systemd").mkdir()
    (installed.hosts.second.home / "emulated-systemd/denies").touch()
    done = installed.tidegate(*installed.command("service", "install"))
    assert done.returncode == 2 and f"bob@{SWITCHED[1]}: a service starts at boot only with lingering" in done.stderr
    assert "sudo loginctl enable-linger bob" in done.stderr and installed.leftovers() == []


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_models_share_the_hosts_and_come_back_as_they_were_last_applied(installed, tmp_path, tiny_llama):
    def answer_of(model):
        installed.model = model
        return installed.greedy(PROMPT, 4)

    def networks_on(host):
        return [launcher.environ()["NCCL_SOCKET_IFNAME"] for launcher in launchers(host.processes())]

    hosts, gone = installed.hosts, shutil.copytree(tiny_llama, tmp_path / "gone")
    wide = {"name": "wide", "model": tiny_llama, "parallel": {"tp": 2, "nodes": 2}, "start": "on_demand"}
    small = {"name": "small", "model": tiny_llama, "placement": [{"address": SWITCHED[1]}]}
    installed.document |= {"model": None, "parallel": None, "max_context_tokens": 2048, "models": [small]}
    done = installed.tidegate(*installed.command("service", "install"))
    assert done.returncode == 0, done.stdout + done.stderr
    expected = answer_of("small")
    assert [networks_on(host) for host in hosts.both] == [[], ["=fast"]]

    installed.command(models=[small | {"aliases": ["gpt-4o"]}, wide, {"model": str(gone), "start": "on_demand"}])
    installed.on_first("apply", str(shutil.copy(installed.file, tmp_path)), variables=[f"TEAM_KEY={KEY}"])
    shutil.rmtree(gone)
    for index in (0, 1):
        installed.cut_power(index)
    for index in (0, 1):
        installed.on(index, "systemctl boot")
    eventually(lambda: network.answers(f"http://{installed.listen}/ready?model=small"), 2 * BOOT_TIMEOUT_S, 0.5)
    assert answer_of("gpt-4o") == answer_of("wide") == expected
    assert [networks_on(host) for host in hosts.both] == [["=fast"], ["=fast"] * 2]
    installed.model = "gone"
    assert installed.refusal(PROMPT)[0] == 503
    installed.use_key("another")
    assert installed.refusal(PROMPT)[0] == 401
    assert installed.tidegate("service", "remove").returncode == 0 and installed.leftovers() == []
