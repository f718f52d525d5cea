"""One boot of a tiny Llama on vLLM at TP2 on two worker actors, shared by all tests here.

Its KV cache is pinned under the model's length, so Tidegate has to lower the context. Its tuner reads Prometheus.
"""

import json
import shutil
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.support import crowd, prometheus, streams, traffic, vllm_builds, whole_events
from tests.support.keyed import KEY, ServedWithKey, open_routes
from tests.support.models import greedy_by_transformers
from tests.support.serve import IN_ENGINE, eventually, prompt_of, run_tidegate
from tests.support.sglang_api import ask
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.tuning.backoff import LEAST_WAIT_S
from tidegate.workers.node.network import free_port

pytestmark = pytest.mark.engine
KV_TOKENS = 10240
PROMETHEUS = f"127.0.0.1:{free_port()}"
STALL_S = 40
LOGS_REQUESTS = ("--enable-log-requests", "--enable-log-outputs")


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    adapters = ("vllm_spy.py", "step_faults.py")
    for file in adapters:
        shutil.copy(IN_ENGINE / file, folder)
    (folder / "faults").mkdir()
    config = {
        "engine": "vllm",
        "python": vllm_builds.cpu_python(),
        "model": tiny_llama,
        "device": "cpu",
        "parallel": {"tp": 2, "nodes": 2},
        "engine_args": ["--api-key", "sk-of-another-team", KEY, "--enable-prompt-tokens-details", *LOGS_REQUESTS],
        "env": {"SPY_FOLDER": str(folder), "FAULT_FOLDER": str(folder / "faults")},
        "adapters": [{"file": file, "module": "vllm.v1.worker.gpu_worker"} for file in adapters],
        "gateway": traffic.LOG,
        "drain_timeout_s": 0.5,
        "memory": {"floor": "1GiB", "kv": f"{KV_TOKENS} tokens"},
        "prefill": {"max_chunk_tokens": 1024},
        "stall_timeout_s": STALL_S,
        "metrics": {"prometheus_url": f"http://{PROMETHEUS}"},
    }
    with ServedWithKey(folder, config) as served:
        yield served.ready()


def test_both_ranks_applied_the_adapters_and_the_agreed_size(served):
    ranks = served.json("status")["ranks"]
    assert [(rank["rank"], rank["kv_tokens"]) for rank in ranks] == [(0, KV_TOKENS), (1, KV_TOKENS)]
    assert all({"kv", "knobs", "probe", "release", "vllm_spy.py"} <= set(rank["adapters"]) for rank in ranks)
    assert "Worker_TP1" in served.cli("logs", "--rank", 1).stdout


def test_both_ranks_ran_the_same_probe_up_to_a_full_chunk(served):
    first, second = (served.chunks(rank["pid"]) for rank in served.json("status")["ranks"])
    probe = served.json("budget")["probe"]
    assert first == second and min(len(first), probe["steps"]) >= 5
    assert max(first[: probe["steps"]]) == probe["chunk_tokens"] == 1024


def test_only_the_probes_answer_without_the_key_on_the_engines_port_and_no_process_shows_it(served):
    address = streams.engine_address(served)
    assert open_routes(address) == {"/health", "/ping", "/metrics"}
    body = {"model": served.model, "prompt": [5, 6], "max_tokens": 1}
    assert [ask(address, "/invocations", body, key)[0] for key in (None, "sk-wrong", KEY)] == [401, 401, 200]
    assert not [process for process in served.processes() if KEY in str(process.cmdline())]


def test_the_rendezvous_of_two_nodes_listens_only_on_their_address(served):
    assert {host for _, host in served.listeners()} == {"127.0.0.1"}


def test_a_resumed_stream_has_every_field_as_an_undisturbed_one(served):
    assert whole_events.wrong_fields(served, whole_events.completions(prompt_of(300, seed=7)), KEY) == {}


@pytest.mark.parametrize("journal", [b"1 99999999\n", b"1 -1\n", b"no journal\n"])
def test_an_earlier_output_that_the_model_cannot_have_given_leaves_the_engine_serving(served, journal):
    port = whole_events.EnginePort(served, KEY)
    try:
        answer = b"".join(port.wire("/v1/completions", {"prompt": [5, 6]}, journal))
    except urllib.error.HTTPError as refusal:
        answer = refusal.read()
    assert b"vocabulary" in answer or b"cannot be read" in answer
    assert len(served.greedy([5, 6], 2)) == 2 and served.json("status")["restarts"] == 0


def test_a_chunk_change_in_mid_prefill_reaches_both_ranks_at_one_step_and_keeps_the_tokens(
    served, sglang_python, tiny_llama
):
    pids = [rank["pid"] for rank in served.json("status")["ranks"]]
    earlier, prompt = len(served.chunks(pids[0])), prompt_of(9000, seed=1)
    (served.folder / "slow").touch()
    with ThreadPoolExecutor() as pool, served.stub() as admin:
        answer = pool.submit(served.greedy, prompt, 16)
        eventually(lambda: len(served.chunks(pids[0])) >= earlier + 2)
        admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(chunk_tokens=300)))
        (served.folder / "slow").unlink()
        ranks = admin.GetStatus(pb.GetStatusRequest()).ranks
        assert [rank.knobs.chunk_tokens for rank in ranks] == [300, 300]
        assert ranks[0].knobs_step == ranks[1].knobs_step
        tokens = answer.result()

    ran = served.chunks(pids[0])[earlier:]
    assert ran == served.chunks(pids[1])[earlier:]
    before = ran.index(300)
    assert before >= 2 and ran[:-1] == [1024] * before + [300] * (len(ran) - before - 1)
    assert sum(ran) == len(prompt)
    assert tokens == greedy_by_transformers(sglang_python, tiny_llama, prompt, 16)


def test_a_stream_and_shorter_prompts_pass_a_long_one_and_all_keep_their_tokens(served):
    outcome = crowd.share_the_engine(served, KEY)
    assert outcome.wrong == [] and outcome.ended[-1] == "long" and outcome.pieces_meanwhile > 15, outcome


def test_each_rank_counts_its_prefills_and_releases_from_the_threshold_on(served):
    served.set("chunk_tokens=1024", "empty_cache_tokens=2048")
    steps, released = served.metric("tidegate_prefill_steps_total"), served.metric("tidegate_empty_cache_total")
    served.complete(prompt_of(3000, seed=2), 8)
    eventually(lambda: served.metric("tidegate_prefill_steps_total") == {rank: n + 3 for rank, n in steps.items()})
    assert served.metric("tidegate_empty_cache_total") == {rank: n + 2 for rank, n in released.items()}
    assert served.metric("tidegate_governor_faults_total") == {0: 0, 1: 0}


def test_a_prefill_shows_while_it_runs_and_its_tokens_are_counted_and_logged(served):
    traffic.check_a_cold_and_a_cached_prompt(served, served.folder / "faults/slow", KEY)


def test_the_whole_advertised_context_is_served_and_a_longer_prompt_gets_a_400(served):
    assert served.request("/v1/models")["data"][0]["max_model_len"] == KV_TOKENS
    assert served.complete(prompt_of(KV_TOKENS - 4, seed=3), 4)["usage"]["total_tokens"] == KV_TOKENS
    status, text = served.refusal(prompt_of(KV_TOKENS + 1, seed=4))
    assert status == 400 and str(KV_TOKENS) in text


@pytest.mark.slow
def test_the_tuner_lowers_by_the_ranks_and_raises_nothing_without_prometheus(served):
    def status():
        return served.json("status")

    served.set("chunk_tokens=auto", "empty_cache_tokens=auto")
    with ThreadPoolExecutor() as pool, prometheus.running(served.folder, PROMETHEUS, served.metrics_address) as server:
        eventually(lambda: prometheus.query(PROMETHEUS, "count_over_time(tidegate_ready[1m]) > 2"))
        with served.squeezed():
            eventually(lambda: status()["held"] and status()["ranks"][1]["knobs"]["chunk_tokens"] == 256)
            waiting = pool.submit(served.greedy, prompt_of(600, seed=5), 2)
            time.sleep(2)
            assert not waiting.done() and "holding all prefills" in served.moves()[0]
            server.kill()
        assert len(waiting.result()) == 2
    time.sleep(2 * LEAST_WAIT_S + 2)
    assert status()["knobs"]["empty_cache_tokens"] == 256 and "no knob rises" in served.cli("events").stdout
    with prometheus.running(served.folder, PROMETHEUS, served.metrics_address):
        eventually(lambda: status()["knobs"]["chunk_tokens"] == 1024, timeout_s=120)
    assert "clear of the floor" in served.moves()[-1]
    served.set("floor_bytes=auto")


def test_the_cache_grows_and_then_shrinks_on_both_ranks_and_keeps_its_warmest_prefix(served):
    served.set(f"kv_tokens={2 * KV_TOKENS}")
    assert served.metric("tidegate_kv_tokens") == {0: 2 * KV_TOKENS, 1: 2 * KV_TOKENS}
    prompts = [prompt_of(2000, seed=f"resized {number}") for number in range(7)]  # more than the cache had at boot
    answers = [served.complete(prompt, 8) for prompt in prompts]
    served.set(f"kv_tokens={KV_TOKENS}")
    assert served.metric("tidegate_kv_tokens") == {0: KV_TOKENS, 1: KV_TOKENS}
    again = served.complete(prompts[-1], 8)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 1800
    assert again["choices"][0]["text"] == answers[-1]["choices"][0]["text"]


def test_a_report_has_nothing_of_a_request_that_the_engine_has_logged(served):
    served.complete([5, 6], stop=["Atlantis"])
    assert "Atlantis" in served.cli("logs").stdout
    report = served.cli("report", "-").stdout
    assert "Atlantis" not in report and KEY not in report and "POST /v1/completions" in report
    assert [bool(node["engine_version"]) for node in json.loads(report)["nodes"]] == [True, True]


def test_plan_answers_from_the_saved_report(served):
    budget = served.json("budget")
    same = json.loads(run_tidegate("plan", budget["report_path"], "--json").stdout)["budget"]
    assert (same["kv_tokens"], same["context_tokens"]) == (KV_TOKENS, KV_TOKENS)
    running = json.loads(served.cli("plan", "--kv", f"{KV_TOKENS // 2} tokens", "--context=auto", "--json").stdout)
    assert running["budget"]["kv_tokens"] == KV_TOKENS // 2 and served.cli("plan", "--kv", "1TiB").returncode == 2
    done = run_tidegate("plan", budget["report_path"], "--floor", "1TiB")
    assert done.returncode == 2 and "short" in done.stdout


@pytest.mark.slow
def test_an_idle_engine_is_not_taken_for_a_stuck_one(served):
    time.sleep(STALL_S + 5)
    assert (served.json("status")["state"], served.json("status")["restarts"]) == ("ready", 0)


@pytest.mark.slow
@pytest.mark.parametrize("above", [0, 1], ids=["scheduler", "endpoint"])
def test_a_frozen_process_above_the_ranks_is_noticed_though_they_report(served, above):
    before = served.json("status")
    rank = psutil.Process(before["ranks"][0]["pid"])
    rank.parents()[above].suspend()
    eventually(lambda: served.json("status")["generation"] > before["generation"], 120, every_s=2)
    eventually(lambda: served.json("status")["state"] == "ready", 400, every_s=2)
    assert served.json("status")["failures"][-1]["cause"] == "stalled" and not rank.is_running()
    assert len(served.greedy(prompt_of(100, seed=6), 2)) == 2


@pytest.mark.slow
def test_an_apply_that_does_not_boot_is_rolled_back_and_the_stream_that_it_cut_goes_on(served):
    config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
    config["env"]["FAULT_AT_BOOT"] = "1"
    (broken := served.folder / "broken.yaml").write_text(yaml.safe_dump(config))
    request = {"prompt": prompt_of(100, seed=8), "max_tokens": 400, "temperature": 0, "logprobs": 1}
    request["extra_body"] = {"ignore_eos": True}
    before, slow = served.json("status"), served.folder / "faults/slow"
    with streams.client(served, KEY) as client, ThreadPoolExecutor() as pool:
        expected = streams.read(client, served.model, request)
        slow.write_text("0.3")
        reading = pool.submit(streams.read, client, served.model, request, got := streams.Read())
        eventually(lambda: got.events >= 4)
        applying = pool.submit(served.cli, "apply", broken)
        eventually(lambda: served.json("status")["gateway"]["held_requests"] == 1, 120)
        slow.unlink()
        done = applying.result()
        assert done.returncode == 1 and "the last one serves again" in done.stderr and "no weights today" in done.stderr
        assert reading.result() == expected and len(got.ids) == 1
    assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    after = served.json("status")
    assert after["generation"] == before["generation"] + 2
    assert after["gateway"]["resumed_requests"] == before["gateway"]["resumed_requests"] + 1


def test_stop_leaves_no_process(served):
    """Ends the shared deployment, so it stays last."""
    assert len(served.processes()) > 8
    assert served.cli("stop").returncode == 0
    assert served.processes() == []
