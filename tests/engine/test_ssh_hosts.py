"""`tidegate serve --hosts` against real sshd, on two emulated hosts. The tests share them."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.models import greedy_by_transformers
from tests.support.serve import IN_ENGINE, eventually, launchers, named, prompt_of, run_tidegate
from tests.support.ssh_hosts import CABLED, OWN_ADDRESS, SWITCHED, Launched, SshHosts
from tests.support.team import Team
from tests.support.users import tidegate_as_another_user
from tidegate.controller import version
from tidegate.workers.node.network import try_bind
from tidegate.workers.runtimes.process import kill_all
from tidegate.workers.runtimes.reaper import is_alive
from tidegate.workers.spec import Address

pytestmark = pytest.mark.engine
PROMPT = prompt_of(300, seed=3)

# An engine that boots for ever, or fails at once, for the tests that are about all that surrounds it.
WAITS, FAILS = "import time; print('waiting', flush=True); time.sleep(3600)", "raise SystemExit('no such kernel')"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, sglang_python):
    shared = [tmp_path_factory.getbasetemp(), Path(sglang_python).parents[1]]
    with SshHosts(tmp_path_factory.mktemp("ssh-hosts"), shared) as ssh_hosts:
        yield ssh_hosts


@pytest.fixture
def write(tmp_path, tiny_llama, sglang_python):
    def config(engine=None, **more):
        document = {"name": "chat", "model": tiny_llama, "python": sglang_python, "parallel": {"tp": 2}}
        if engine:
            (tmp_path / "sglang").mkdir(exist_ok=True)
            (tmp_path / "sglang/__init__.py").write_text("")
            (tmp_path / "sglang/launch_server.py").write_text(engine)
            document |= {"python": "python3", "env": {"PYTHONPATH": str(tmp_path)}}
        (tmp_path / "chat.yaml").write_text(yaml.safe_dump(document | more))
        return tmp_path / "chat.yaml"

    return config


def engines(hosts):
    """Waits until each host has one."""

    def of(host):
        return [process for process in launchers(host.processes()) if process.name().startswith("python")]

    return [eventually(lambda host=host: of(host), 240)[0] for host in hosts.both]


def test_every_problem_of_every_host_is_listed_and_no_host_is_changed(hosts, write):
    (hosts.first.home / "model").mkdir()
    (hosts.first.home / "model/config.json").write_text("{}")
    before = [sorted(host.home.rglob("*")) for host in hosts.both]
    file = write(model="~/model", python="/no/python", listen="203.0.113.1:8000", env={"GLOO_SOCKET_IFNAME": "eth7"})
    done = run_tidegate("serve", file, "--hosts", hosts.names, env=hosts.env)
    has, second = "no such interface is up there with an IPv4 address", f"bob@{SWITCHED[1]}"
    assert done.returncode == 2
    assert [line.partition("; ")[0] for line in done.stderr.removeprefix("error: ").splitlines()] == [
        "spark: listen: cannot serve on 203.0.113.1:8000: Cannot assign requested address",
        "spark: python: /no/python is missing there, or has no sglang",
        f"{second}: model: cannot read {hosts.second.home}/model/config.json",
        f"{second}: python: /no/python is missing there, or has no sglang",
        f"spark: GLOO_SOCKET_IFNAME is eth7, and {has}",
        f"{second}: GLOO_SOCKET_IFNAME is eth7, and {has}",
    ]
    assert [sorted(host.home.rglob("*")) for host in hosts.both] == before and hosts.leftovers() == []


def test_a_host_that_would_ask_for_a_password_or_is_named_twice_is_refused(hosts, write):
    keyless = f"Host keyless\n  HostName {SWITCHED[1]}\n  PubkeyAuthentication no\n"
    hosts.ssh.config.write_text(keyless + "Match all\n" + hosts.ssh.config.read_text())
    names = f"spark,alice@{SWITCHED[0]},keyless"
    done = run_tidegate("serve", write(WAITS, parallel={"tp": 3, "check": False}), "--hosts", names, env=hosts.env)
    assert done.returncode == 2 and f"alice@{SWITCHED[0]}: it is the same machine as spark" in done.stderr
    assert "Permission denied" in done.stderr and "`ssh keyless` must work without" in done.stderr


@pytest.mark.slow
def test_it_is_wired_closed_and_lean_outlives_its_terminal_and_ends_on_ctrl_c(hosts, write, request):
    file = write(WAITS, placement=[{}, {"env": {"NCCL_IB_HCA": "mine"}}])
    (settings := hosts.first.home / ".nccl.conf").write_text("# from the admin\nNCCL_SOCKET_IFNAME=fa\n")
    request.addfinalizer(settings.unlink)
    with Launched(hosts, file) as served:
        started = engines(hosts)
        assert f"spark: {CABLED[0]} on fast; " in served.output and "NCCL_IB_HCA=mine (yours)" in served.output
        names = ("SGLANG_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "HOME")
        assert [[engine.environ()[name] for name in names] for engine in started] == [
            [CABLED[0], "fast", "fa", "=roce0:1", str(hosts.first.home)],
            [CABLED[1], "fast", "=fast", "mine", str(hosts.second.home)],
        ]
        assert (hosts.second.home / ".local/state/tidegate/chat/engine-1.log").exists()

        assert hosts.first.processes("ray.util.client") == []
        (server,) = hosts.first.processes("/gcs_server")
        token = Path(f"/proc/{server.pid}/root{server.environ()['RAY_AUTH_TOKEN_PATH']}").read_text()
        assert token not in served.output + str([process.info for process in psutil.process_iter(["cmdline"])])
        assert Path(f"/proc/{server.pid}/root{server.environ()['HOME']}/ray_bootstrap_config.yaml").exists()
        address = hosts.first.processes("processes.controller")[-1].environ()["RAY_ADDRESS"]
        ask = f"import ray; ray._raylet.GcsClient(address='{address}').internal_kv_keys(b'', None)"
        env = hosts.env | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}
        python = next(hosts.second.home.glob(".cache/tidegate/hosts/*/bin/python"))
        stranger = subprocess.run([*hosts.second.enter, python, "-c", ask], env=env, capture_output=True, timeout=120)
        assert b"Authentication" in stranger.stderr
        served.process.send_signal(signal.SIGHUP)
        served.process.wait(60)

    other = run_tidegate("serve", write(WAITS, max_context_tokens=99), "--hosts", hosts.names, env=hosts.env)
    assert other.returncode == 2 and "chat is already running there, with another config" in other.stderr
    with Launched(hosts, write(WAITS, placement=[{}, {"env": {"NCCL_IB_HCA": "mine"}}])) as again:
        assert again.await_output("on cpu: rank 0").json("status")["name"] == "chat"
        assert all(engine.is_running() for engine in started)
        again.process.send_signal(signal.SIGINT)
        assert again.process.wait(120) == 0 and hosts.leftovers() == []


@pytest.mark.slow
def test_the_forwarded_admin_port_is_closed_to_other_users_and_the_hosts_copy_of_the_keys_follows(hosts, write):
    stranger, file = tidegate_as_another_user(), write(WAITS, gateway={"api_keys_file": "keys.yaml"})
    (keys := file.with_name("keys.yaml")).write_text("first: key-number-one")
    with Launched(hosts, file) as served:
        engines(hosts)
        for command in ("stop", "logs"):
            assert "no controller answers" in run_tidegate(command, command=stranger).stderr
        eventually(lambda: "waiting" in served.cli("logs").stdout)

        (copy,) = Path(f"/proc/{hosts.first.pid}/root/tmp").glob("tidegate-*/files/*/keys.yaml")
        keys.write_text("second: key-number-two")
        eventually(lambda: copy.read_text() == keys.read_text())
        assert served.cli("stop").returncode == served.process.wait(60) == 0
    assert hosts.leftovers() == []


@pytest.mark.slow
def test_two_on_the_same_hosts_get_ports_of_their_own_and_keep_them(hosts, write, tmp_path, monkeypatch):
    monkeypatch.setitem(hosts.env, "XDG_STATE_HOME", str(tmp_path / "state"))

    def tidegate(*words):
        return run_tidegate(*words, env=hosts.env)

    with Launched(hosts, write(WAITS)) as chat:
        chat.await_output("on cpu: rank 0")
        with Launched(hosts, write(WAITS, name="code")) as code:
            assert "listen gets port 8001" in code.await_output("on cpu: rank 0").output
        with Launched(hosts, write(WAITS, name="code")) as again:
            again.await_output("Following it").await_output("on cpu: rank 0")
            assert "--name code  (serves on 127.0.0.1:8001" in tidegate("status").stderr
            assert tidegate("stop", "--name", "chat").returncode == chat.process.wait(60) == 0
            assert tidegate("stop").stdout == "Stopped code.\n" and again.process.wait(60) == 0
    assert hosts.leftovers() == []


@pytest.mark.slow
def test_a_failed_boot_leaves_nothing_and_keeps_its_output(hosts, write):
    done = run_tidegate("serve", write(FAILS), "--hosts", hosts.names, env=hosts.env)
    assert done.returncode == 1 and "no such kernel" in done.stderr and hosts.leftovers() == []
    assert "no such kernel" in (hosts.first.home / ".local/state/tidegate/chat/serve.log").read_text()
    events, logs, report = (run_tidegate(*command).stdout for command in (["events"], ["logs"], ["report", "-"]))
    assert "no such kernel" in events and logs.count("--- generation 1 starts") == 2
    assert f"==> {CABLED[1]}, rank 1 <==" in logs and "no such kernel" in logs
    assert len(json.loads(report)["nodes"]) == 2 and version.commit() in json.loads(report)["versions"]["tidegate"]


@pytest.mark.slow
def test_nothing_outlives_the_first_hosts_agent_even_with_no_link(hosts, write):
    with Launched(hosts, write(WAITS)):
        engines(hosts)
    (agent,) = hosts.first.processes("hosts.agent")
    agent.kill()
    eventually(lambda: not hosts.leftovers(), 120)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "word"), [(0, "/gcs_server"), (1, "")], ids=["the head", "all on a host"])
def test_what_is_killed_starts_again(hosts, write, index, word):
    with Launched(hosts, write(WAITS)) as served:
        before = engines(hosts)
        kill_all(hosts.both[index].processes(word))
        eventually(lambda: not any(is_alive(engine.pid) for engine in before), 240)
        assert not set(engines(hosts)) & set(before)
        assert served.cli("stop").returncode == served.process.wait(60) == 0
    assert hosts.leftovers() == []


@pytest.mark.slow
def test_it_is_followed_again_and_leaves_no_port_open_in_the_operators_ssh_master(hosts, write):
    plain = hosts.ssh.config.read_text()
    hosts.ssh.config.write_text(f"ControlPath {hosts.ssh.bin}/%n\nControlMaster auto\nControlPersist 600\n{plain}")
    subprocess.run(["ssh", "-fN", "spark"], env=hosts.env, stdout=subprocess.DEVNULL, check=True)
    try:
        with Launched(hosts, write(WAITS)):
            engines(hosts)
        with Launched(hosts, write(WAITS)) as again:
            assert again.await_output("Following it").await_output("on cpu: rank 0").cli("stop").returncode == 0
            assert again.process.wait(60) == 0
        try_bind(Address("127.0.0.1", 50051))
    finally:
        subprocess.run(["ssh", "-Oexit", "spark"], env=hosts.env, check=True)
        hosts.ssh.config.write_text(plain)
    assert hosts.leftovers() == []


@pytest.mark.slow
def test_ctrl_c_while_it_sends_tidegate_leaves_no_part_of_it(hosts, write):
    shutil.rmtree(cache := hosts.second.home / ".cache/tidegate/hosts", ignore_errors=True)
    with Launched(hosts, write(WAITS)) as served:
        eventually(lambda: list(cache.glob(".partial-*")), every_s=0.01)
        served.process.send_signal(signal.SIGINT)
        assert served.process.wait(60) == 130
    assert hosts.leftovers() == list(cache.glob(".partial-*")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "placed"),
    [("127.0.0.1", "rank 0 on 127.0.0.1"), (f"{OWN_ADDRESS},spark", f"0 on {OWN_ADDRESS}; rank 1 on {SWITCHED[0]}")],
    ids=["alone", "with another"],
)
def test_this_machine_is_a_host_with_no_ssh_to_itself(hosts, write, tmp_path, names, placed):
    env = hosts.env | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    done = run_tidegate("serve", write(FAILS, parallel={"tp": len(names.split(","))}), "--hosts", names, env=env)
    assert done.returncode == 1 and "no such kernel" in done.stderr and placed in done.stdout
    assert hosts.leftovers() == []


@pytest.mark.slow
def test_sglang_serves_through_the_loss_of_links_of_ray_and_of_an_agent(
    hosts, write, tiny_llama, sglang_python, tmp_path
):
    expected = greedy_by_transformers(sglang_python, tiny_llama, PROMPT, 8)
    for host in hosts.both:
        (host.home / "tiny").symlink_to(tiny_llama)
    # This file is hidden from the hosts.
    spy = {"file": str(IN_ENGINE / "sglang_spy.py"), "module": "sglang.srt.model_executor.model_runner"}
    small = {"memory": {"probe": False, "kv": "4096 tokens"}, "env": {"SPY_FOLDER": str(tmp_path), "SPY_SECRET": "-"}}
    with Launched(hosts, write(model="~/tiny", adapters=[spy], **small), "~/tiny") as served:
        assert served.await_output("Look around").greedy(PROMPT, 8) == expected
        ranks = [rank["pid"] for rank in served.json("status")["ranks"]]
        assert served.chunks(ranks[1]) and served.metric("tidegate_memory_available_bytes").keys() == {0, 1}

        kill_all([process for host in hosts.both for process in host.processes("sshd")])
        assert served.await_output("the SSH link is back", times=2).greedy(PROMPT, 8) == expected
        assert [rank["pid"] for rank in served.json("status")["ranks"]] == ranks

        for host, word in ((hosts.second, "/raylet/raylet"), (hosts.first, "/raylet/raylet"), (hosts.first, "/gcs_")):
            starts = served.output.count("Ray starts again")
            with served.undisturbed():
                kill_all([process for process in host.processes(word) if process.name() in ("raylet", "gcs_server")])
                served.await_output("Ray starts again", times=starts + 1)

        hosts.second.processes("hosts.agent")[0].kill()
        eventually(lambda: (now := served.json("status"))["generation"] > 1 and now["state"] == "ready", 400, 3)
        assert served.greedy(PROMPT, 8) == expected

        assert served.cli("stop").returncode == 0
        stay = ("torchinductor_", "sglang_loads_")  # a cache, and what SGLang leaves whenever it ends itself
        assert [one for one in hosts.leftovers() if not (isinstance(one, Path) and one.name.startswith(stay))] == []
        assert served.process.wait(60) == 0


@pytest.mark.slow
def test_a_replica_on_each_host_serves_through_the_first_hosts_gateway(hosts, write, tiny_llama):
    sizes = {"memory": {"kv": "16384 tokens", "probe": False}, "max_context_tokens": 2048}
    with Launched(hosts, write(parallel={"tp": 1}, replicas=2, **sizes), tiny_llama) as served:
        team = Team(served.await_output("Look around"), clients=8, answer_tokens=300)
        replicas = served.json("status")["replicas"]
        assert [replica["nodes"] for replica in replicas] == [[CABLED[0]], [CABLED[1]]]
        assert replicas[1]["engine_endpoint"].startswith(f"http://{CABLED[1]}:") and replicas[1]["sent_requests"]
        (doomed,) = named(engines(hosts)[1].children(recursive=True), "sglang::sched")
        with team.working():
            doomed.kill()
        assert served.json("status")["gateway"]["resumed_requests"] > 0
        assert served.cli("stop").returncode == 0 and served.process.wait(60) == 0
    assert hosts.leftovers() == []
