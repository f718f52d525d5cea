"""Several real models on the CPU, behind one port."""

import json
import re
import shutil

import psutil
import pytest

from tests.support.cluster import plain_cluster
from tests.support.dashboard import DASHBOARD
from tests.support.models import make_llama
from tests.support.serve import BOOT_TIMEOUT_S, eventually, prompt_of
from tests.support.served_models import ServedModels

pytestmark = [pytest.mark.engine, pytest.mark.timeout(4 * BOOT_TIMEOUT_S)]
PROMPT = prompt_of(40, "models")
SMALL = {"device": "cpu", "max_context_tokens": 2048, "memory": {"probe": False}, "env": {"OMP_NUM_THREADS": "1"}}


@pytest.fixture(scope="module")
def entries(sglang_python, tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    broken = shutil.copytree(tiny_llama, folder / "broken")
    (broken / "model.safetensors").unlink()
    return [
        {"name": "broken", "model": str(broken)},
        {"name": "first", "model": tiny_llama, "aliases": ["gpt-4o"]},
        {"name": "org/second:1b", "model": make_llama(sglang_python, folder / "heads", "heads"), "start": "on_demand"},
    ]


@pytest.fixture(scope="module")
def served(entries, tmp_path_factory):
    with ServedModels(tmp_path_factory.mktemp("served"), SMALL | {"models": entries}) as served:
        yield served.ready()


def test_each_request_reaches_its_model_and_one_that_cannot_boot_disturbs_no_other(served):
    assert served.states() == {"broken": "failed", "first": "ready", "org/second:1b": "idle"}
    listed = [card["id"] for card in served.request("/v1/models")["data"]]
    assert listed[:4] == ["broken", "first", "gpt-4o", "org/second:1b"]
    status, text = served["third"].refusal(PROMPT)
    assert status == 404 and "first, gpt-4o, org/second:1b" in text
    status, text = served["broken"].refusal(PROMPT)
    assert status == 503 and "has no weights" in text

    first = served["first"].greedy(PROMPT, 8)
    with served["gpt-4o"].streaming():
        second = served["org/second:1b"].complete(PROMPT, 8)  # it waits for the boot
    assert second["model"] == "org/second-1b" and served["org/second:1b"].greedy(PROMPT, 8) != first
    assert served["gpt-4o"].greedy(PROMPT, 8) == first and served.status_of("first")["generation"] == 1
    assert 'tidegate_model_state{deployment="models",model="first",state="ready"} 1.0' in served.scrape()
    in_dashboard = set(re.findall(r"tidegate_model_\w+", DASHBOARD.read_text()))
    assert in_dashboard and in_dashboard <= set(re.findall(r"^\w+", served.scrape(), re.MULTILINE))


@pytest.mark.slow
def test_the_commands_take_a_model(served):
    assert "broken: " in served.cli("status").stdout and "KV cache" in served.cli("budget", "--model", "first").stdout
    assert "name one with --model: broken, first" in served.cli("logs").stderr
    assert "there is no model third; known: broken, first" in served.cli("logs", "--model", "third").stderr
    assert "served_model_name" in served.cli("logs", "--model", "first", "-n", 10_000).stdout
    assert "It fits" in served.cli("plan", "--model", "first", "--context", 1024).stdout
    events = served.cli("events", "--model", "broken").stdout.splitlines()
    assert events and all("model broken" in line for line in events if line[:2] == "20")
    report = json.loads(served.cli("report", "-").stdout)
    assert [model["name"] for model in report["models"]] == ["broken", "first", "org/second:1b"]

    served["org/second:1b"].complete(PROMPT)
    assert served.cli("set", "--model", "first", "chunk_tokens=512").returncode == 0
    other_pid = served.pid_of("org/second:1b")
    assert served.cli("restart", "--model", "first").returncode == 0
    status = served.status_of("first")
    assert (status["generation"], status["pinned"]) == (2, ["chunk_tokens"])
    assert served.pid_of("org/second:1b") == other_pid and not served.status_of("org/second:1b")["pinned"]


@pytest.mark.slow
def test_a_new_controller_adopts_every_model(served):
    served["org/second:1b"].complete(PROMPT)
    pids = [served.pid_of(name) for name in ("first", "org/second:1b")]
    controller_pid = served.json("status")["controller_pid"]
    with served["first"].streaming():
        psutil.Process(controller_pid).kill()
        eventually(lambda: (now := served.status_if_any()) and now["controller_pid"] != controller_pid, 120, 1)
        served.await_states(**{"first": "ready", "org/second:1b": "ready", "broken": "failed"})
    assert [served.pid_of(name) for name in ("first", "org/second:1b")] == pids


@pytest.mark.slow
def test_apply_adds_changes_and_removes_models_and_the_others_serve_on(served, entries, tiny_llama):
    broken, first, second = entries
    served["org/second:1b"].complete(PROMPT)
    pid = served.pid_of("first")
    with served["first"].streaming():
        done = served.apply([broken, first, second | {"idle_stop_s": 2}])
        assert done.returncode == 0 and "takes no restart" in done.stdout, done.stderr
        served.await_states(**{"org/second:1b": "idle"})
        done = served.apply([first, {"name": "bad", "model": broken["model"]}])
        assert done.returncode == 1 and "model bad did not boot" in done.stderr
        assert served.states().keys() == {"broken", "first", "org/second:1b"}
        done = served.apply([first, {"name": "new", "model": tiny_llama}])
        assert done.returncode == 0, done.stderr
        assert served.states() == {"first": "ready", "new": "ready"}
        done = served.apply([first, {"name": "new", "model": second["model"]}])
        assert done.returncode == 0, done.stderr
    assert served["new"].greedy(PROMPT, 8) != served["first"].greedy(PROMPT, 8)
    assert served["org/second:1b"].refusal(PROMPT)[0] == 404 and served.pid_of("first") == pid
    assert served.cli("stop").returncode == 0 and served.process.wait(60) == 0 and served.processes() == []


@pytest.mark.slow
def test_on_a_cluster_the_models_get_the_gpus_that_the_deployment_has_reserved(tiny_llama, tmp_path):
    """Ray only counts GPUs, so it can have three that are not there. A script in place of the engine names its own."""
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" > "$TELL"\nexit 1\n')
    python.chmod(0o755)
    sizes = {"wide": 2, "one": 1, "other": 1}
    models = [
        {"name": name, "model": tiny_llama, "parallel": {"tp": size}, "env": {"TELL": str(tmp_path / name)}}
        for name, size in sizes.items()
    ]
    with plain_cluster("--num-gpus=3"), ServedModels(tmp_path, {"python": str(python), "models": models}) as served:
        assert served.failure().count("has no sglang installed") == 3
    wide, one, other = (set((tmp_path / name).read_text().strip().split(",")) for name in sizes)
    assert len(wide) == 2 and wide | one == {"0", "1", "2"} and len(other) == 1
