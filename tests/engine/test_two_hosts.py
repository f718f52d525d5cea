"""One Ray job on two hosts, through every fault in turn. The tests share it, and the last one stops it."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import prometheus
from tests.support.dashboard import panel_queries
from tests.support.hosts import HEAD, OTHER, TwoHosts, documented, grpcurl
from tests.support.job import STALL_S, Job
from tests.support.serve import IN_ENGINE, actors, agent_of, engine_of, eventually, prompt_of
from tidegate.controller import version
from tidegate.workers.node import network
from tidegate.workers.runtimes.process import kill_all
from tidegate.workers.runtimes.reaper import is_alive

pytestmark = pytest.mark.engine
PROMPT = prompt_of(600, seed=0)


@pytest.fixture(scope="module")
def job(tiny_llama, sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-hosts")
    with TwoHosts(folder, [tmp_path_factory.getbasetemp(), Path(sglang_python).parents[1]]) as hosts:
        job = Job(hosts, folder, sglang_python, tiny_llama)
        try:
            job.ready(1)
            job.tokens = job.greedy(PROMPT, 8)
            yield job
        finally:
            print(hosts.run("ray job logs chat").stdout)


@contextlib.contextmanager
def recovering(job, cause, keeps_gateway=True):
    """Yields the ranks' pids, for the body to do harm. It must then serve again, with no survivor and its pins."""
    before = job.ready(1)
    if not before["pinned"]:
        job.set("empty_cache_tokens=4096")
    pids = [rank["pid"] for rank in before["ranks"]]
    engine = [process.pid for pid in pids for process in engine_of(pid)]
    yield pids
    if not keeps_gateway:
        job.ready(before["generation"] + 1)
    assert job.greedy(PROMPT, 8) == job.tokens  # it is held, or sent again
    after = job.ready(before["generation"] + 1)
    assert not [pid for pid in engine if is_alive(pid)]
    assert (after["restarts"], after["endpoint"]) == (before["restarts"] + 1, before["endpoint"])
    assert after["pinned"] == ["empty_cache_tokens"]
    assert [rank["knobs"]["empty_cache_tokens"] for rank in after["ranks"]] == [4096, 4096]
    if cause:
        assert (after["failures"][-1]["cause"], after["failures"][-1]["generation"]) == (cause, before["generation"])
    assert (after["gateway"]["pid"] == before["gateway"]["pid"]) == keeps_gateway
    assert after["gateway"]["failed_requests"] == 0


def harm_the_third_chunk(job, pid, fault):
    """Any hit in the prefix cache would shift its chunks. So it starts with a token below those of other prompts,
    and not with that of the last generation's, which was sent again to this one."""
    (job.folder / f"{fault}-{pid}").write_text("2048")
    prompt = [job.status()["generation"] % 2, *prompt_of(4999, seed=fault)]
    assert job.complete(prompt)["usage"]["completion_tokens"] == 1
    assert (job.folder / f"struck-{pid}").exists()


def test_it_serves_across_the_hosts_from_nodes_that_have_no_tidegate(job):
    ranks = job.status()["ranks"]
    assert [rank["node"] for rank in ranks] == [HEAD, OTHER]
    assert len({os.stat(f"/proc/{rank['pid']}/ns/net").st_ino for rank in ranks}) == 2  # noqa: PTH116
    assert "tidegate" not in job.hosts.shell("pip list") and len(set(job.tokens)) > 1
    assert "libraries" not in psutil.Process(ranks[1]["pid"]).environ()["PYTHONPATH"]


def test_the_packed_job_knows_its_commit(job):
    assert version.commit() in json.loads(job.cli("report", "-").stdout)["versions"]["tidegate"]


def test_ray_takes_no_job_without_its_token(job):
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen("http://127.0.0.1:8265/api/jobs/", timeout=30)
    assert refused.value.code == 401


def test_a_node_without_the_heads_token_is_told_to_copy_it(job):
    done = job.hosts.without_token
    assert done.returncode == 2 and f"copy ~/.ray/auth_token from {HEAD}" in done.stderr


def test_the_packed_job_names_a_ray_that_is_too_old(job, tmp_path):
    (older := tmp_path / "ray-2.9.3.dist-info").mkdir()
    (older / "METADATA").write_text("Name: ray\nVersion: 2.9.3\n")
    done = job.hosts.run(f"PYTHONPATH={tmp_path} sh job/tidegate/serve x.yaml")
    assert done.returncode == 2 and "has Ray 2.9.3. Tidegate needs Ray 2.61 or later" in done.stderr


def test_both_ranks_take_the_logits_budget_of_the_config(job):
    assert [rank["knobs"]["logits_budget_bytes"] for rank in job.status()["ranks"]] == [768 << 20] * 2


def test_grpcurl_tunes_it_with_the_token_and_not_without(job):
    def call(*headers):
        body = json.dumps({"pin": {"empty_cache_tokens": 4096}})
        command = [grpcurl(), "-plaintext", *headers, "-d", body, job.admin, "tidegate.admin.v1.Admin/SetKnobs"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert "Unauthenticated" in call().stderr and job.status()["pinned"] == []
    assert json.loads(call("-H", f"authorization: Bearer {job.token}").stdout)["pinned"] == ["empty_cache_tokens"]
    assert [rank["knobs"]["empty_cache_tokens"] for rank in job.status()["ranks"]] == [4096, 4096]


def test_the_engines_tuning_route_needs_its_key(job):
    with pytest.raises(urllib.error.HTTPError) as refused:
        job.request("/set_internal_state", {"server_args": {"max_running_requests_cap": 1}})
    assert refused.value.code in (401, 403)


def test_every_panel_of_the_dashboard_has_data(job, tmp_path):
    listen = f"127.0.0.1:{network.free_port()}"
    with prometheus.running(tmp_path, listen, job.metrics_address):
        job.complete(prompt_of(5000, seed=1))

        def empty():
            of_one_model = [
                (title, promql) for title, promql in panel_queries("chat") if "tidegate_model_" not in promql
            ]
            return [title for title, promql in of_one_model if not prometheus.query(listen, promql)]

        with contextlib.suppress(AssertionError):
            eventually(lambda: not empty(), every_s=1)
        assert empty() == []


def serve_beside(job, folder):
    """Return how the guide's command for a cluster with no dashboard ends."""
    elsewhere = {"state_dir": "state", "admin": {"listen": 20001}, "metrics": {"listen": 20002}}
    adapters = [job.config["adapters"][0] | {"file": str(IN_ENGINE / "sglang_spy.py")}]
    (folder / "chat.yaml").write_text(yaml.safe_dump(job.config | elsewhere | {"adapters": adapters}))
    return job.hosts.run(f"cd {folder}; PATH={Path(sys.executable).parent}:$PATH; {documented('RAY_ADDRESS=')}")


def test_killing_the_controller_under_load_fails_no_request_and_reloads_nothing(job):
    before, adopted = job.status(), threading.Event()

    def load():
        going = itertools.takewhile(lambda _: not adopted.is_set(), itertools.count())
        return [job.complete(prompt_of(1500, seed), 4)["usage"]["completion_tokens"] for seed in going]

    with ThreadPoolExecutor() as pool:
        answers = pool.submit(load)
        try:
            os.kill(before["controller_pid"], signal.SIGKILL)
            eventually(lambda: not is_alive(before["controller_pid"]))
            after = job.ready(1)
        finally:
            adopted.set()
    assert len(answers.result()) > 1 and set(answers.result()) == {4}
    assert after["controller_pid"] != before["controller_pid"]
    for key in ("generation", "pinned", "knobs", "kv_tokens", "context_tokens"):
        assert after[key] == before[key]
    assert [rank["pid"] for rank in after["ranks"]] == [rank["pid"] for rank in before["ranks"]]
    assert {"adopted", "budget"} <= {event["kind"] for event in job.json("events")["events"]}
    job.set("chunk_tokens=512")
    assert [rank["knobs"]["chunk_tokens"] for rank in job.status()["ranks"]] == [512, 512]
    job.set("chunk_tokens=auto")


@pytest.mark.slow
def test_a_rank_that_is_killed_in_a_step_leaves_that_step_on_record(job):
    with recovering(job, "died") as pids:
        harm_the_third_chunk(job, pids[1], "kill")
    failure = job.status()["failures"][-1]
    assert failure["message"].startswith(f"rank 1 on {OTHER}: its process (pid {pids[1]}) ended")
    step = failure["ranks"][1]["steps"][-1]
    assert (step["chunk_tokens"], step["prefix_tokens"]) == (1024, 2048) and step["headroom_bytes"] > 0
    assert "its last chunk was 1,024 tokens on a prefix of 2,048" in job.cli("events").stdout
    assert "failed at" in job.cli("status").stdout


@pytest.mark.slow
def test_a_rank_that_hangs_in_a_step_is_noticed_while_the_endpoint_answers(job):
    with ThreadPoolExecutor() as pool, recovering(job, "stalled") as pids:
        pool.submit(harm_the_third_chunk, job, pids[1], "hang")
        eventually(lambda: (job.folder / f"struck-{pids[1]}").exists())
        assert network.answers(f"http://{job.listen}/ready")
    assert job.status()["failures"][-1]["ranks"][1]["steps"][-1]["prefix_tokens"] == 2048


@pytest.mark.slow
def test_after_running_out_of_memory_the_next_launch_has_a_larger_margin(job):
    def margin_bytes():
        return next(item["bytes"] for item in job.json("budget")["ranks"][0]["items"] if item["name"] == "cushion")

    before = margin_bytes()
    with recovering(job, "out_of_memory") as pids:
        harm_the_third_chunk(job, pids[1], "exhaust")
    assert margin_bytes() > before and "an earlier launch ran out of memory" in job.cli("events").stdout


@pytest.mark.slow
def test_no_secret_is_in_any_output(job):
    key = psutil.Process(job.status()["ranks"][0]["pid"]).environ()["TIDEGATE_KNOBS_KEY"]
    shown = [job.cli(*command).stdout for command in (["status", "--json"], ["events"], ["logs", "-n", 10_000])]
    stored = [path.read_text() for path in (job.folder / "state/chat").rglob("*") if path.is_file()]
    stored.append(job.cli("report", "-").stdout)
    served = [job.scrape(), json.dumps(job.request("/server_info"))]
    assert all("[secret]" in text for text in shown)  # the spy has printed it, and put it into its error
    for text in (*shown, *stored, *served, job.output):
        assert not [secret for secret in (job.token, job.secret, key) if secret in text]


@pytest.mark.slow
def test_restart_finishes_the_running_request_first(job):
    with ThreadPoolExecutor() as pool, recovering(job, None) as pids:
        (job.folder / "slow").touch()
        steps = len(job.chunks(pids[0]))
        answer = pool.submit(job.greedy, prompt_of(6000, seed=2), 4)
        eventually(lambda: len(job.chunks(pids[0])) > steps)
        assert "is serving at" in job.cli("restart").stdout and len(answer.result()) == 4
        (job.folder / "slow").unlink()


@pytest.mark.slow
def test_a_frozen_rank(job):
    with recovering(job, "stalled") as pids:
        os.kill(pids[1], signal.SIGSTOP)
        job.hurry()
    assert job.status()["failures"][-1]["message"].startswith(f"rank 1 on {OTHER}: it has sent no reading")


@pytest.mark.slow
def test_a_frozen_detokenizer(job):
    with recovering(job, "stalled") as pids:
        next(p for p in engine_of(pids[0]) if "detoken" in str(p.cmdline())).suspend()
        job.hurry()
    assert job.status()["failures"][-1]["message"].startswith("the detokenizer (pid ")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_agent_takes_its_engine_along_and_is_replaced(job, rank):
    with recovering(job, None, keeps_gateway=rank == 1) as pids:
        agent_of(pids[rank]).kill()
        job.hurry()


@pytest.mark.slow
def test_a_frozen_agent_is_replaced_only_once_its_engine_does_not_answer(job):
    with recovering(job, "lost", keeps_gateway=False) as pids:
        agent_of(pids[0]).suspend()
        time.sleep(STALL_S + 10)
        assert job.status()["state"] == "ready" and job.greedy(PROMPT, 8) == job.tokens
        engine_of(pids[0])[0].suspend()
        job.hurry()


@pytest.mark.slow
def test_no_stream_notices_the_end_of_both_actors(job):
    with job.undisturbed():
        kill_all(actors(job.hosts.processes()))


@pytest.mark.slow
def test_no_stream_notices_the_end_of_ray_on_the_other_host(job):
    with job.undisturbed():
        job.hosts.kill_ray(OTHER, "raylet")


@pytest.mark.slow
def test_streams_outlive_rays_head_and_the_next_job_adopts_the_engine(job):
    with job.undisturbed(timeout_s=300):
        job.hosts.kill_ray(HEAD, "gcs_server")
        job.hosts.kill_ray(OTHER, "raylet")  # by itself, it would wait a minute for the old head
        job.hosts.shell(documented("ray job submit"))
    assert "took over generation" in job.output


@pytest.mark.slow
@pytest.mark.parametrize("given_up", [False, True], ids=["briefly", "until Ray gives the node up"])
def test_cutting_the_link(job, given_up):
    with recovering(job, "lost"):
        job.hosts.ip(OTHER, "link set cable down")
        try:
            job.hurry()
            if given_up:
                eventually(lambda: "waiting for a node" in job.status()["detail"], 300, every_s=2)
        finally:
            job.hosts.ip(OTHER, "link set cable up")


def test_a_second_controller_is_refused_a_stop_leaves_nothing_and_every_command_of_the_guide_has_run(job, tmp_path):
    def ours():
        processes = []
        for process in job.hosts.processes():
            with contextlib.suppress(psutil.Error):
                if any(word in " ".join(process.cmdline()) for word in ("tidegate.", "sglang", "ray::Worker")):
                    processes.append(process)
        return processes

    second = serve_beside(job, tmp_path)
    assert second.returncode == 2 and "another controller is running chat on this cluster" in second.stderr
    job.ready(1)
    assert len(ours()) >= 8
    job.hosts.shell(documented("ray job stop"))
    with contextlib.suppress(AssertionError):
        eventually(lambda: not ours(), 10)
    assert ours() == []
    assert job.hosts.ask("print({g['state'] for g in ray.util.placement_group_table().values()})") == "{'REMOVED'}"
    assert job.hosts.ask("print(ray.util.list_named_actors(all_namespaces=True))").count("chat/") == 0
    assert "nothing is left running" in job.hosts.shell(documented("ray job logs"))
    job.hosts.shell(documented("ray job delete"))
    assert job.hosts.run("ray job status chat").returncode != 0
    assert job.hosts.have_not_run() == []
