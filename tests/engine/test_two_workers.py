"""One boot of a tiny Llama at TP2 on two worker actors, shared by all tests here. Rank 1 holds more memory."""

import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.models import greedy_by_transformers
from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of, run_tidegate
from tidegate.controller.admin import admin_pb2 as pb

pytestmark = pytest.mark.engine
MIB = 1 << 20
BALLAST_MIB = 256
DEFAULTS = {"chunk_tokens": 1024, "empty_cache_tokens": 8192, "floor_bytes": 1024 * MIB}


@pytest.fixture(scope="module")
def booted(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-workers")
    shutil.copy(IN_ENGINE / "sglang_spy.py", folder)
    config = {
        "name": "tiny",
        "model": tiny_llama,
        "device": "cpu",
        "parallel": {"tp": 2, "nodes": 2},
        "placement": [{}, {"address": "127.0.0.1", "env": {"SPY_BALLAST_MIB": BALLAST_MIB}}],
        "engine_args": ["--page-size", 16],
        "env": {"SPY_FOLDER": str(folder)},
        "adapters": [{"file": "sglang_spy.py", "module": "sglang.srt.model_executor.model_runner"}],
        "memory": {"floor": "1GiB"},
        "prefill": {"max_chunk_tokens": "1k"},
    }
    with Served(folder, config) as served:
        yield served.ready()


@pytest.fixture
def served(booted):
    for leftover in (*booted.folder.glob("chunks-*"), booted.folder / "slow"):
        leftover.unlink(missing_ok=True)
    yield booted
    if booted.process.poll() is None:
        booted.set(*(f"{knob}=auto" for knob in DEFAULTS))


def applied_knobs(served):
    return [rank["knobs"] for rank in served.json("status")["ranks"]]


def test_status_shows_two_actors_whose_ranks_applied_the_same_adapters(served):
    status = served.json("status")
    assert (status["state"], status["generation"], status["endpoint"]) == ("ready", 1, f"http://{served.listen}")
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1]
    actors = set()
    for rank in status["ranks"]:
        assert {"kv", "knobs", "release", "sglang_spy.py"} <= set(rank["adapters"])
        assert (rank["node"], rank["engine_version"], rank["knobs"]) == ("127.0.0.1", "1.0.1", DEFAULTS)
        actors.add(next(p.pid for p in psutil.Process(rank["pid"]).parents() if p.name().startswith("ray::Worker")))
    assert len(actors) == 2
    assert "tiny is ready" in served.cli("status").stdout


def test_budget_names_the_rank_that_holds_more_and_both_take_its_size(served):
    budget = served.json("budget")
    light, heavy = budget["ranks"]
    held = [sum(item["bytes"] for item in rank["items"] if item["name"] == "buffers") for rank in (light, heavy)]
    assert held[1] - held[0] == pytest.approx(BALLAST_MIB * MIB, rel=0.3)
    assert budget["limiting_rank"] == 1
    assert budget["kv_tokens"] == heavy["offered_tokens"] < light["offered_tokens"]
    assert [rank["kv_tokens"] for rank in served.json("status")["ranks"]] == [budget["kv_tokens"]] * 2
    assert served.request("/server_info")["max_total_num_tokens"] == budget["kv_tokens"]
    assert "rank 1 (limiting)" in served.cli("budget").stdout


def test_a_chunk_change_in_mid_prefill_reaches_both_ranks_at_one_step_and_keeps_the_tokens(
    served, sglang_python, tiny_llama
):
    pids = [rank["pid"] for rank in served.json("status")["ranks"]]
    prompt = prompt_of(7000, seed=1)
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool, served.stub() as admin:
        answer = pool.submit(served.greedy, prompt, 16)
        eventually(lambda: len(served.chunks(pids[0])) >= 2)
        admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(chunk_tokens=272)))
        ranks = admin.GetStatus(pb.GetStatusRequest()).ranks
        assert [rank.knobs.chunk_tokens for rank in ranks] == [272, 272]
        assert ranks[0].knobs_step == ranks[1].knobs_step
        tokens = answer.result()

    ran = served.chunks(pids[0])
    assert ran == served.chunks(pids[1])
    before = ran.index(272)
    assert before >= 2 and ran[:-1] == [1024] * before + [272] * (len(ran) - before - 1)
    assert sum(ran) == len(prompt)
    assert tokens == greedy_by_transformers(sglang_python, tiny_llama, prompt, 16)
    assert len(set(tokens)) > 4


@pytest.mark.parametrize(("threshold", "releases"), [("auto", 2), ("0", 0)])
def test_each_rank_releases_after_the_chunks_from_the_threshold_on(served, threshold, releases):
    served.set(f"empty_cache_tokens={threshold}")
    steps, released = served.metric("tidegate_prefill_steps_total"), served.metric("tidegate_empty_cache_total")
    served.complete(prompt_of(8300, seed=threshold))  # the last two of nine chunks end at or past 8192
    eventually(lambda: served.metric("tidegate_prefill_steps_total") == {rank: n + 9 for rank, n in steps.items()})
    assert served.metric("tidegate_empty_cache_total") == {rank: n + releases for rank, n in released.items()}


def test_the_memory_metrics_are_each_ranks_own(served):
    reserved = served.metric("tidegate_memory_reserved_bytes")
    allocated = served.metric("tidegate_memory_allocated_bytes")
    for rank in served.json("status")["ranks"]:
        number = rank["rank"]
        assert reserved[number] == pytest.approx(psutil.Process(rank["pid"]).memory_info().rss, rel=0.1)
        assert 0 < allocated[number] <= reserved[number] * 1.05
    assert set(served.metric("tidegate_memory_available_bytes")) == {0, 1}
    assert served.metric("tidegate_governor_faults_total") == {0: 0, 1: 0}


@pytest.mark.parametrize("value", ["0", "-16", "100", "1040"])
def test_a_bad_value_is_refused_with_the_range_and_changes_nothing(served, value):
    done = served.cli("set", "empty_cache_tokens=4096", f"chunk_tokens={value}")
    assert done.returncode == 2
    assert "allowed: 16 to 1024 in multiples of 16" in done.stderr
    assert applied_knobs(served) == [DEFAULTS] * 2
    assert served.json("status")["pinned"] == []


def test_under_real_pressure_the_tuner_tightens_says_why_and_comes_back(served):
    floor = int(min(served.metric("tidegate_memory_available_bytes").values())) - 1024 * MIB
    served.set(f"floor_bytes={floor}")
    calm = applied_knobs(served)
    assert calm[0]["chunk_tokens"] == 1024
    hold = "import sys; held = b'x' * (2 << 30); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE):
        tight = {"chunk_tokens": 256, "empty_cache_tokens": 1024, "floor_bytes": floor}
        eventually(lambda: applied_knobs(served) == [tight] * 2)
        served.complete(prompt_of(1024, seed=2))
        assert served.chunks(served.json("status")["ranks"][1]["pid"]) == [256] * 4
    eventually(lambda: applied_knobs(served) == calm, timeout_s=120)

    moves = [event["message"] for event in served.json("events")["events"] if event["kind"] == "tuner"]
    assert re.match(
        r"chunk_tokens 1024 -> 512, empty_cache_tokens 8192 -> 4096: rank \d has .* under the floor", moves[0]
    )
    assert re.match(r"chunk_tokens 512 -> 1024, .*clear of the floor", moves[-1])
    assert moves[0] in served.cli("events").stdout


def test_logs_come_from_either_worker(served):
    second = served.cli("logs", "--rank", 1).stdout
    assert " TP1 " in second and " TP0 " not in second
    assert served.cli("logs").stdout.count("==> 127.0.0.1, rank") == 2
    assert "allowed: 0 to 1" in served.cli("logs", "--rank", 2).stderr


def test_the_admin_api_has_health_and_reflection(served):
    with grpc.insecure_channel(served.admin) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert {"tidegate.admin.v1.Admin", "grpc.health.v1.Health"} <= set(reflected.get_services())
        assert reflected.FindFileContainingSymbol("tidegate.admin.v1.Admin").service[0].name == "Admin"


def test_a_second_controller_on_the_same_port_is_refused(served):
    done = run_tidegate("serve", "tidegate.yaml", cwd=served.folder)
    assert done.returncode == 1 and f"admin.listen: cannot listen on {served.admin}" in done.stderr
    assert served.json("status")["state"] == "ready"


def test_sigterm_finishes_the_running_request_and_leaves_no_process(served):
    """Ends the shared deployment, so it stays last."""
    pid = served.json("status")["ranks"][0]["pid"]
    assert len(served.processes()) > 8
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(served.greedy, prompt_of(4000, seed=3), 4)
        eventually(lambda: served.chunks(pid))
        served.process.send_signal(signal.SIGTERM)
        assert len(answer.result()) == 4
    assert served.process.wait(90) == 0
    assert served.processes() == []
