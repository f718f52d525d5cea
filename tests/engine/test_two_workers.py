"""One boot of a tiny Llama at TP2 on two worker actors, shared by all tests here. Rank 1 holds more memory, and
clients reach the engine directly, with its key."""

import contextlib
import itertools
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support import crowd
from tests.support.keyed import KEY, ServedWithKey, open_routes
from tests.support.models import greedy_by_transformers
from tests.support.samples import launch_spec
from tests.support.serve import IN_ENGINE, TIDEGATE, actors, agent_of, eventually, named, prompt_of, run_tidegate
from tests.support.sglang_api import ask
from tidegate.adapters.protocol.messages import ChunkLimit, Knobs
from tidegate.adapters.sglang import knob_route
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.config.units import parse_address
from tidegate.workers.engines import ENGINES
from tidegate.workers.runtimes.lease import LEASE_S
from tidegate.workers.runtimes.process import kill_all

pytestmark = pytest.mark.engine
MIB = 1 << 20
BALLAST_MIB = 256
DEFAULTS = {
    "chunk_tokens": 1024,
    "empty_cache_tokens": 8192,
    "floor_bytes": 1024 * MIB,
    "empty_cache_slack_bytes": 512 * MIB,
    "logits_budget_bytes": 2048 * MIB,
    "max_pause_s": None,
    "prefill_share": 0.5,
}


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
        "engine_args": ["--page-size", 16, "--api-key", KEY],
        "env": {"SPY_FOLDER": str(folder)},
        "adapters": [{"file": "sglang_spy.py", "module": "sglang.srt.model_executor.model_runner"}],
        "memory": {"floor": "1GiB"},
        "gateway": {"enabled": False},
        "prefill": {"max_chunk_tokens": "1k"},
    }
    with ServedWithKey(folder, config) as served:
        yield served.ready()


@pytest.fixture
def served(booted):
    for leftover in (*booted.folder.glob("chunks-*"), booted.folder / "slow"):
        leftover.unlink(missing_ok=True)
    yield booted
    if booted.process.poll() is None:
        booted.set(*(f"{knob}=auto" for knob in (*DEFAULTS, "kv_tokens")))


def applied_knobs(served):
    return [{name: rank["knobs"][name] for name in DEFAULTS} for rank in served.json("status")["ranks"]]


def test_status_shows_two_actors_whose_ranks_applied_the_same_adapters(served):
    status = served.json("status")
    assert (status["state"], status["generation"], status["endpoint"]) == ("ready", 1, f"http://{served.listen}")
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1]
    assert status["gateway"] is None and not [own for own in served.processes() if ".gateway." in str(own.cmdline())]
    for rank in status["ranks"]:
        assert {"kv", "knobs", "release", "sglang_spy.py"} <= set(rank["adapters"])
        assert (rank["node"], rank["engine_version"]) == ("127.0.0.1", "1.0.1")
        assert rank["knobs"] == DEFAULTS | {"kv_tokens": status["kv_tokens"]}
        assert agent_of(rank["pid"]).pid == served.process.pid
    assert len(actors(served.processes())) == 2
    assert int(Path(f"/proc/{rank['pid']}/oom_score_adj").read_text()) < 1000  # Ray's default, the first to be killed
    assert "tiny is ready" in served.cli("status").stdout


def test_only_the_probes_answer_without_the_key_and_no_process_shows_it(served):
    assert open_routes(served.listen) <= {"/health", "/ready", "/liveness", "/ping"}
    assert [ask(served.listen, route)[0] for route in ("/health", "/ready", "/health_generate")] == [200, 200, 401]
    assert ask(served.listen, "/health_generate", key=KEY)[0] == 200
    assert not [process for process in served.processes() if KEY in str(process.cmdline())]


def test_the_engines_admin_routes_are_as_on_the_stock_engine_and_no_client_sends_knobs(served):
    assert ask(served.listen, "/abort_request", {"rid": "none"}, KEY)[0] == 200
    eventually(lambda: ask(served.listen, "/flush_cache", key=KEY)[0] == 200)  # it waits for no running request
    assert ask(served.listen, "/set_internal_state", {"server_args": {}}, KEY)[0] == 403
    assert ask(served.listen, knob_route.PATH, {}, KEY)[0] == 404


def test_the_rendezvous_of_two_nodes_listens_only_on_their_address(served):
    assert {host for _, host in served.listeners()} == {"127.0.0.1"}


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_stream_and_shorter_prompts_pass_a_long_one_and_all_keep_their_tokens(served):
    outcome = crowd.share_the_engine(served, KEY)
    assert outcome.wrong == [] and outcome.ended[-1] == "long" and outcome.pieces_meanwhile > 15, outcome
    first, second = (served.chunks(rank["pid"]) for rank in served.json("status")["ranks"])
    assert first == second and first.count(256) >= 6000 // 256 and 1024 in first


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


def test_under_real_pressure_the_tuner_tightens_holds_says_why_and_comes_back(served):
    served.set(f"kv_tokens={served.json('status')['kv_tokens']}")  # or the cache would give way
    pids = [rank["pid"] for rank in served.json("status")["ranks"]]
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(served.greedy, prompt_of(12_000, seed=2), 2)
        with served.squeezed():
            eventually(lambda: served.json("status")["held"] and applied_knobs(served)[1]["chunk_tokens"] == 256)
            (served.folder / "slow").unlink()
            waiting = pool.submit(served.greedy, prompt_of(1024, seed=3), 2)
            ran = served.chunks(pids[0])
            assert "holding all prefills" in served.cli("status").stdout
            time.sleep(LEASE_S + 1)
            assert served.chunks(pids[0]) == ran and not (running.done() or waiting.done())
        assert len(running.result()) == len(waiting.result()) == 2
    assert served.chunks(pids[0]) == served.chunks(pids[1]) and sum(served.chunks(pids[0])) == 13_024
    usual = {"chunk_tokens": 1024, "empty_cache_tokens": 8192}.items()
    eventually(lambda: all(usual <= knobs.items() for knobs in applied_knobs(served)), timeout_s=120)

    down = next(move for move in served.moves() if "holding all prefills" in move)
    assert re.search(r"rank \d has .* (under|above) the floor", down) and down in served.cli("events").stdout
    # Where the probe finds that even the smallest chunk needs the whole reserve, that comes back as the hold ends.
    up = [move for move in served.moves() if re.match(r"chunk_tokens \d+ -> 1024", move)]
    assert up and re.search("clear of the floor|prefills go on", up[-1]), served.moves()


@contextlib.contextmanager
def in_the_controllers_place(served):
    """It is suspended meanwhile. Yields what sends knobs, and the first rank's pid."""
    status, spec = served.json("status"), launch_spec(listen=parse_address(served.listen))
    controller, rank = psutil.Process(status["controller_pid"]), psutil.Process(status["ranks"][0]["pid"])
    controller.suspend()
    try:
        yield lambda knobs: ENGINES["sglang"].deliver(spec, rank.environ(), knobs, 60), rank.pid
    finally:
        controller.resume()


@pytest.mark.slow
def test_short_prompts_pass_a_long_one_that_a_hold_has_paused(served, sglang_python, tiny_llama):
    prompt = prompt_of(6000, seed=8)
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool:
        with in_the_controllers_place(served) as (send, pid):
            long = pool.submit(served.greedy, prompt, 8)
            eventually(lambda: served.chunks(pid))
            send(Knobs(10_001, **DEFAULTS, limits=(ChunkLimit(1024, 3000),), hold=True))
            assert [len(served.greedy(prompt_of(length, seed=9), 2)) for length in (2000, 100)] == [2, 2]
            assert not long.done()
        assert long.result() == greedy_by_transformers(sglang_python, tiny_llama, prompt, 8)
    assert sum(served.chunks(pid)) <= 6000 + 2000 + 100  # nothing has run twice


def test_a_lowered_chunk_counts_the_tokens_of_short_prompts_and_not_their_pages(served):
    """By pages of 16, they would go four at a time, and take 14 steps with the long one."""
    (served.folder / "slow").touch()
    with in_the_controllers_place(served) as (send, pid):
        send(Knobs(20_001, **DEFAULTS, limits=(ChunkLimit(64, 3000),)))
        served.complete([prompt_of(3, seed) for seed in range(40)] + [prompt_of(200, seed=11)])
    chunks = served.chunks(pid)
    assert sum(chunks) == 320 and max(chunks) <= 64 and len(chunks) <= 9, chunks


@pytest.mark.slow
def test_a_rank_that_gets_its_requests_late_runs_the_same_chunks(served):
    """It is frozen while the change is made."""
    pids = [rank["pid"] for rank in served.json("status")["ranks"]]
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(served.greedy, prompt_of(5000, seed=4), 2)
        eventually(lambda: served.chunks(pids[0]))
        psutil.Process(pids[1]).suspend()
        change = pool.submit(served.set, "chunk_tokens=512")
        eventually(lambda: served.json("status")["pinned"])
        assert not change.done()
        psutil.Process(pids[1]).resume()
        change.result(), answer.result()
    assert served.chunks(pids[0]) == served.chunks(pids[1]) and {1024, 512} <= set(served.chunks(pids[0]))


def test_a_cache_of_pages_shrinks_on_both_nodes_in_mid_prefill_and_keeps_the_tokens(served, sglang_python, tiny_llama):
    status, prompt = served.json("status"), prompt_of(5000, seed=10)
    least_tokens, pid = status["kv_cache"]["min_tokens"], status["ranks"][0]["pid"]
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(served.greedy, prompt, 8)
        eventually(lambda: len(served.chunks(pid)) >= 2)
        served.set(f"kv_tokens={least_tokens}")
        assert answer.result() == greedy_by_transformers(sglang_python, tiny_llama, prompt, 8)
    assert [rank["kv_tokens"] for rank in served.json("status")["ranks"]] == [least_tokens] * 2
    assert served.greedy(prompt, 8) == answer.result() and sum(served.chunks(pid)) <= 5000 + 16
    served.set(f"kv_tokens={status['kv_tokens']}")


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


def test_a_second_controller_for_the_name_is_refused(served):
    done = run_tidegate("serve", "tidegate.yaml", cwd=served.folder)
    assert done.returncode == 2 and "another controller is running tiny" in done.stderr
    assert served.json("status")["state"] == "ready"


def adopted(served, before, launches):
    eventually(lambda: served.output.count("serving at") == launches + 1, 120)
    after = served.json("status")
    assert (after["generation"], after["pinned"]) == (1, before["pinned"])
    return [rank["pid"] for rank in after["ranks"]] == [rank["pid"] for rank in before["ranks"]]


def test_the_engine_outlives_a_killed_controller_whose_state_dir_cannot_be_written(served):
    served.set("chunk_tokens=512")
    before, state = served.json("status"), served.folder / "state/tiny"
    launches = served.output.count("serving at")
    moved = state.rename(state.with_name("moved"))
    state.touch()  # permissions would not stop root
    try:
        psutil.Process(before["controller_pid"]).kill()
        assert len(served.greedy(prompt_of(2000, seed=6), 2)) == 2
        assert adopted(served, before, launches) and before["pinned"] == ["chunk_tokens"]
        assert "will not outlast a restart" in served.cli("set", "chunk_tokens=256").stderr
    finally:
        state.unlink()
        moved.rename(state)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["an actor", "the agent"])
def test_the_engine_outlives_a_frozen_worker_and_a_controller_that_is_killed_meanwhile(served, frozen):
    before, launches = served.json("status"), served.output.count("serving at")
    worker = actors(served.processes())[0] if frozen == "an actor" else psutil.Process(served.process.pid)
    worker.suspend()
    try:
        eventually(lambda: "does not answer" in str(served.json("status")["notes"]))
        psutil.Process(before["controller_pid"]).kill()
        time.sleep(30)
        assert len(served.greedy(prompt_of(500, seed=7), 2)) == 2
    finally:
        worker.resume()
    assert adopted(served, before, launches)


@pytest.mark.slow
def test_streams_and_the_engine_outlive_an_actor_the_raylet_and_then_the_gcs(served):
    for name in ("ray::Worker", "raylet", "gcs_server"):
        with served.undisturbed():
            kill_all(named(served.processes(), name)[:1])
    assert len(actors(served.processes())) == 2 and "Ray starts again on 127.0.0.1" in served.output


def test_status_watch_keeps_drawing_each_ranks_memory(served):
    with subprocess.Popen([*TIDEGATE, "status", "--watch", "--admin", served.admin], stdout=-1, text=True) as watch:
        bars = list(itertools.islice((line for line in watch.stdout if "░" in line and "floor" not in line), 4))
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 0
    assert [line.split()[0] for line in bars] == ["0", "1", "0", "1"]


def test_sigterm_finishes_the_running_request_and_leaves_no_process(served):
    """Ends the shared deployment, so it stays last."""
    pid = served.json("status")["ranks"][0]["pid"]
    assert len(served.processes()) > 8
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(served.greedy, prompt_of(4000, seed=5), 4)
        eventually(lambda: served.chunks(pid))
        served.process.send_signal(signal.SIGTERM)
        assert len(answer.result()) == 4
    assert served.process.wait(90) == 0
    assert served.processes() == []
