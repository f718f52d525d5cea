"""Two real replicas on the CPU, under the load of 32 streams."""

import json
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest
import yaml

from tests.support import streams
from tests.support.serve import BOOT_TIMEOUT_S, TIDEGATE, Served, eventually, prompt_of
from tests.support.team import Team

pytestmark = [pytest.mark.engine, pytest.mark.timeout(4 * BOOT_TIMEOUT_S)]
FATAL_TOKEN = 511


@pytest.fixture(scope="module", params=["sglang", pytest.param("vllm", marks=pytest.mark.slow)])
def served(request, tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = streams.config(request.param, tiny_llama, folder, replicas=2, env={"OMP_NUM_THREADS": "1"})
    config["engine_args"] = "--enforce-eager" if request.param == "vllm" else ""  # no parsers, which need a chat model
    with Served(folder, config) as served:
        served.team = Team(served.ready())
        (folder / "slow").write_text("0.1")  # which leaves the cores to the boots
        yield served


def status_of(served, replica):
    return json.loads(served.cli("status", "--json", "--replica", replica).stdout)


def pids(served):
    return [status_of(served, replica["number"])["ranks"][0]["pid"] for replica in served.json("status")["replicas"]]


def whole(served, count=2):
    def status_if_whole():
        status = served.status_if_any()
        return status and [replica["state"] for replica in status["replicas"]] == ["ready"] * count and status

    return eventually(status_if_whole, BOOT_TIMEOUT_S, every_s=1)


def holds(served):
    (line,) = (line for line in served.scrape().splitlines() if line.startswith("tidegate_gateway_holds_total"))
    return float(line.split()[-1])


def apply(served, **changes):
    running = served.folder / "tidegate.yaml"
    (new := served.folder / "new.yaml").write_text(yaml.safe_dump(yaml.safe_load(running.read_text()) | changes))
    done = subprocess.run([*TIDEGATE, "apply", new, "--admin", served.admin], capture_output=True, text=True)
    if done.returncode == 0:
        new.rename(running)
    return done


def env_with(served, **more):
    return yaml.safe_load((served.folder / "tidegate.yaml").read_text())["env"] | more


def test_both_replicas_get_requests_and_a_conversation_stays_with_one(served):
    before = [replica["sent_requests"] for replica in whole(served)["replicas"]]
    assert min(before) > 0
    for turn in range(1, 5):
        served.complete(prompt_of(1000, seed="conversation")[: 200 * turn])

    def sent():
        return sorted(new["sent_requests"] - old for new, old in zip(whole(served)["replicas"], before, strict=True))

    assert eventually(lambda: sum(sent()) == 4) and sent() == [0, 4]


def test_a_further_replica_is_closed_to_all_but_the_gateway(served):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{whole(served)['replicas'][1]['engine_endpoint']}/v1/models", timeout=30)


def test_the_commands_and_the_metrics_know_the_replicas(served):
    served.set("chunk_tokens=512")
    assert [status_of(served, replica)["ranks"][0]["knobs"]["chunk_tokens"] for replica in (0, 1)] == [512, 512]
    served.set("chunk_tokens=auto")
    assert "2 of 2 replicas serving" in served.cli("status").stdout
    assert "generation 1" in served.cli("logs", "--replica", 1, "-n", 10_000).stdout
    assert "there is no replica 2; allowed: 0, 1" in served.cli("budget", "--replica", 2).stderr
    kv_lines = [line for line in served.scrape().splitlines() if line.startswith("tidegate_kv_tokens")]
    assert len(kv_lines) == 2 and 'replica="0"' in kv_lines[0] and 'replica="1"' in kv_lines[1]


@pytest.mark.slow
def test_a_new_controller_adopts_both(served):
    before, controller = pids(served), served.json("status")["controller_pid"]
    with served.team.working():
        psutil.Process(controller).kill()
        assert whole(served)["controller_pid"] != controller
    assert pids(served) == before and served.json("status")["gateway"]["resumed_requests"] == 0


def test_the_streams_of_a_killed_replica_go_on_before_it_is_back(served):
    victim = pids(served)[0]
    with served.team.working():
        psutil.Process(victim).kill()
    status = served.json("status")
    assert status["state"] == "ready" and [replica["state"] for replica in status["replicas"]] == [
        "restarting",
        "ready",
    ]
    assert status["gateway"]["resumed_requests"] > 0 and status["gateway"]["failed_requests"] == 0


@pytest.mark.slow
def test_a_rolling_apply_fails_no_request_and_holds_none(served):
    before, held = whole(served), holds(served)
    with served.team.working():
        done = apply(served, env=env_with(served, A_CHANGE="1"), drain_timeout_s=0)
    assert done.returncode == 0 and "with no pause" in done.stdout, done.stdout + done.stderr
    after = whole(served)
    assert {replica["revision"] for replica in after["replicas"]} == {after["replicas"][0]["revision"]}
    assert after["replicas"][0]["revision"] != before["replicas"][0]["revision"]
    assert holds(served) == held and after["gateway"]["failed_requests"] == 0


@pytest.mark.slow
def test_a_config_that_does_not_boot_touches_no_replica(served):
    whole(served)
    before = pids(served)
    with served.team.working():
        done = apply(served, env=env_with(served, FAULT_AT_BOOT="1"))
    assert done.returncode == 1 and "replica 2 did not boot" in done.stderr, done.stdout + done.stderr
    assert pids(served) == before


@pytest.mark.slow
def test_a_request_that_kills_an_engine_is_refused_and_reaches_no_other(served):
    before = [replica["restarts"] for replica in whole(served)["replicas"]]
    (served.folder / "fatal").write_text(str(FATAL_TOKEN))
    served.timeout_s = 1200
    status, text = served.refusal([5, FATAL_TOKEN, 6])
    (served.folder / "fatal").unlink()
    assert status == 500 and json.loads(text)["error"]["type"] == "fatal"
    after = [replica["restarts"] for replica in whole(served)["replicas"]]
    assert sorted(new - old for new, old in zip(after, before, strict=True)) == [0, 3]


@pytest.mark.slow
def test_a_restart_takes_the_replicas_in_turn_and_holds_no_request(served):
    before, held = whole(served), holds(served)
    with served.team.working():
        assert served.cli("restart").returncode == 0
    generations = [[replica["generation"] for replica in status["replicas"]] for status in (before, whole(served))]
    assert generations[1] == [generation + 1 for generation in generations[0]] and holds(served) == held


@pytest.mark.slow
def test_the_count_changes_live_and_a_sole_replica_rolls_too(served):
    whole(served)
    first, held = pids(served)[0], holds(served)
    with served.team.working():
        for count in (3, 1):
            done = apply(served, replicas=count)
            assert done.returncode == 0 and "This takes no restart" in done.stdout, done.stdout + done.stderr
            assert pids(served)[0] == first and len(pids(served)) == count
        assert apply(served, env=env_with(served, A_CHANGE="2")).returncode == 0
    assert pids(served) != [first] and len(pids(served)) == 1 and holds(served) == held


def test_a_stop_leaves_nothing_running(served):
    assert served.cli("stop").returncode == 0 and served.process.wait(60) == 0
    assert served.processes() == []
