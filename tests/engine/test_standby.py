"""The standby, on each real engine with two workers. A test leaves its deployment with a standby that is ready."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.support import faults, streams
from tests.support.serve import Served, eventually

pytestmark = pytest.mark.engine
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


@pytest.fixture(scope="module", params=["sglang", pytest.param("vllm", marks=pytest.mark.slow)])
def served(request, chat_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "chat.jinja").write_text(TEMPLATE)
    config = streams.config(request.param, chat_llama, folder, standby=True, parallel={"tp": 2, "nodes": 2})
    config["engine_args"] += " --chat-template=chat.jinja"
    with Served(folder, config | {"drain_timeout_s": 0.5}) as served:
        yield served.ready()
        assert served.cli("stop").returncode == 0
        served.process.wait(60)
        assert served.processes() == []


def standby(served):
    return (served.status_if_any() or {}).get("standby") or {}


def await_standby(served):
    """Return the ids of all processes, the standby's among them."""
    eventually(lambda: standby(served).get("ready"), 180, every_s=1)
    return {process.pid for process in served.processes()}


def rank_pids(served):
    return {rank["pid"] for rank in served.json("status")["ranks"]}


def news(served):
    return [event["message"] for event in served.json("events")["events"] if event["kind"] == "standby"]


def apply(served, **changes):
    config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
    (served.folder / "changed.yaml").write_text(yaml.safe_dump(config | changes))
    done = served.cli("apply", str(served.folder / "changed.yaml"))
    assert done.returncode == 0, done.stderr


def test_after_a_kill_the_waiting_processes_serve_and_the_stream_goes_on(served):
    asked = [{"prompt": "the tide", "max_tokens": 60, "temperature": 0, "extra_body": {"ignore_eos": True}}]
    expected, waiting, old_ranks = streams.undisturbed(served, asked), await_standby(served), rank_pids(served)
    generation = served.json("status")["generation"]
    with ThreadPoolExecutor() as pool, faults.injected(served, slow=""):
        reads = pool.submit(streams.undisturbed, served, asked)
        eventually(lambda: (served.json("status")["activity"] or {}).get("decoding_requests"))
        served.kill_rank()
        assert reads.result() == expected
    assert served.json("status")["generation"] == generation + 1
    assert rank_pids(served) <= waiting - old_ranks
    assert "the standby takes over" in news(served)
    assert f"generation {generation + 1} starts" in served.cli("logs", "--lines", "1000").stdout


@pytest.mark.slow
def test_a_restart_uses_it_unless_a_file_of_the_launch_has_changed_or_it_is_cold(served):
    for change, flags, reason in (
        (lambda: None, [], None),
        (lambda: (served.folder / "chat.jinja").write_text(f"{TEMPLATE}."), [], "a file that engine_args names"),
        (lambda: None, ["--cold"], "is to keep less"),
    ):
        waiting, told = await_standby(served), len(news(served))
        change()
        assert served.cli("restart", *flags).returncode == 0
        assert (rank_pids(served) <= waiting) == (reason is None)
        assert (reason or "the standby takes over") in news(served)[told]


@pytest.mark.slow
def test_it_outlives_the_controller_and_is_replaced_when_it_dies(served):
    waiting = await_standby(served)
    with served.undisturbed() as before:
        psutil.Process(before["controller_pid"]).kill()
    await_standby(served)
    newest = max(map(psutil.Process, filter(psutil.pid_exists, waiting)), key=psutil.Process.create_time)
    with served.undisturbed():
        launchers = [process for process in newest.parents() if process.ppid() == served.process.pid]
        (launchers[0] if launchers else newest).kill()
        eventually(lambda: "it has ended" in news(served)[-1])
        await_standby(served)


@pytest.mark.slow
def test_it_goes_under_pressure_and_by_a_live_change(served):
    count = len(await_standby(served))
    floor_bytes = int(min(served.metric("tidegate_memory_available_bytes").values()))
    served.set(f"floor_bytes={floor_bytes + (512 << 20)}")
    eventually(lambda: "memory has run short" in news(served)[-1])
    eventually(lambda: len(served.processes()) < count - 2)
    served.set("floor_bytes=auto")
    await_standby(served)
    generation = served.json("status")["generation"]
    apply(served, standby=False)
    eventually(lambda: len(served.processes()) < count - 2)
    time.sleep(1)
    assert "none: `standby` is false" in served.cli("status").stdout
    apply(served)
    assert served.json("status")["generation"] == generation
