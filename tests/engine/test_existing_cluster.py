"""On a Ray cluster that is not Tidegate's own, with no dashboard and Ray's default settings."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import plain_cluster
from tests.support.scripts import ROOT
from tests.support.serve import Served, eventually, launchers, prompt_of, run_tidegate
from tidegate.workers.agent import detached
from tidegate.workers.node.network import free_port
from tidegate.workers.runtimes.process import kill_all

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def cluster():
    with plain_cluster() as head:
        yield head


def placement_groups():
    code = "import ray; ray.init(); print(*(g['state'] for g in ray.util.placement_group_table().values()))"
    states = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    return [state for state in states if state != "REMOVED"]


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"device": "cuda"}, "this needs 1 GPUs, 1 for each of 1 workers, and the cluster has 0"),
        ({"memory": {"limit": "1TiB", "floor": 0}}, "Start Ray there with RAY_memory_monitor_refresh_ms=0"),
    ],
    ids=["no GPU", "Ray's memory monitor"],
)
def test_what_the_cluster_is_not_fit_for_is_refused_and_leaves_no_placement_group(
    cluster, tiny_llama, tmp_path, config, error
):
    with Served(tmp_path, {"model": tiny_llama, **config}) as served:
        assert error in served.failure() and "loading" not in served.output
    assert placement_groups() == []


@pytest.mark.slow
def test_workers_outlive_their_controller_until_they_are_stopped_by_name(cluster, tiny_llama, tmp_path):
    with Served(tmp_path, {"name": "orphan", "model": tiny_llama}) as first:
        first.await_output("starting sglang")
        (engine,) = eventually(lambda: launchers(cluster.processes()))
        first.process.kill()

    assert run_tidegate("stop", "--name", "orphan").stdout == "Stopped orphan.\n"
    assert not engine.is_running()
    eventually(lambda: not detached.of_deployment("orphan"))
    eventually(lambda: "no deployment named orphan" in run_tidegate("stop", "--name", "orphan").stderr)


@pytest.mark.slow
def test_with_no_ray_a_stop_by_name_ends_this_machines_part(cluster, tiny_llama, tmp_path, monkeypatch):
    with Served(tmp_path, {"name": "alone", "model": tiny_llama}) as first:
        first.await_output("starting sglang")
        first.process.kill()
    with monkeypatch.context() as without_ray:
        without_ray.delenv("RAY_ADDRESS")
        assert run_tidegate("stop", "--name", "alone").stdout == "Stopped alone.\n"
        assert launchers(cluster.processes()) == detached.of_deployment("alone") == []
        assert "This machine has no agent of alone" in run_tidegate("stop", "--name", "alone").stderr
    assert run_tidegate("stop", "--name", "alone").returncode == 0 and placement_groups() == []


@pytest.mark.slow
def test_the_next_serve_adopts_only_the_same_launch_and_a_stop_outlasts_its_kill(cluster, tiny_llama, tmp_path):
    config = {"model": tiny_llama, "listen": f"127.0.0.1:{free_port()}", "env": {"HF_TOKEN": "the-first-secret"}}
    with Served(tmp_path, config) as first:
        first.ready().set("chunk_tokens=64")
        before = first.json("status")
        first.process.kill()
        eventually(lambda: first.processes() == [])

    with Served(tmp_path, config | {"memory": {"floor": "1GiB"}, "env": {"HF_TOKEN": "another-secret"}}) as other:
        error = other.failure()
    assert "memory.floor: auto is running, and 1GiB is asked for" in error
    assert "env.HF_TOKEN: a secret in it has changed" in error and "-secret" not in error

    with Served(tmp_path, config | {"state_dir": "elsewhere"}) as second, ThreadPoolExecutor() as pool:
        after = second.await_output("serving at").json("status")
        assert (after["generation"], after["pinned"], after["knobs"]) == (1, ["chunk_tokens"], before["knobs"])
        assert after["ranks"][0]["pid"] == before["ranks"][0]["pid"]

        steps = second.metric("tidegate_prefill_steps_total")
        answer = pool.submit(second.greedy, prompt_of(3000, seed=1), 16)
        eventually(lambda: second.metric("tidegate_prefill_steps_total") != steps)
        doomed = [parent := psutil.Process(second.process.pid), *parent.children(recursive=True)]
        parent.terminate()  # as `ray job stop` does by default: there is no time to drain
        second.await_output("stopping")
        kill_all(doomed)
        assert len(answer.result()) == 16
        eventually(lambda: second.processes() == [], 90)
    assert placement_groups() == [] and launchers(cluster.processes()) == []


@pytest.mark.slow
def test_a_worker_that_raises_is_not_lost_and_one_of_an_older_release_is_refused(cluster, tiny_llama, tmp_path):
    output = subprocess.check_output([sys.executable, "-m", "tests.support.faulty_workers"], text=True, cwd=ROOT)
    assert output.splitlines()[-2:] == ["fails with OSError: [Errno 24] Too many open files", "answers again"]
    with Served(tmp_path, {"name": "older", "model": tiny_llama}) as served:
        error = served.failure()
    assert "under an older release, and is left as it is" in error and placement_groups()
    removal = "ray.util.remove_placement_group(ray.util.get_placement_group('older'))"
    subprocess.run([sys.executable, "-c", f"import ray; ray.init(namespace='tidegate'); {removal}"], check=True)


@pytest.mark.slow
def test_a_worker_that_is_placed_by_name_follows_it_to_a_new_address(cluster):
    output = subprocess.check_output([sys.executable, "-m", "tests.support.moving_node"], text=True, cwd=ROOT)
    assert re.findall(r"placed on (\S+)", output) == ["127.0.0.2", "127.0.0.3"]


@pytest.mark.slow
def test_replicas_beyond_the_cluster_are_refused_and_a_stop_by_name_ends_them_all(cluster, tiny_llama, tmp_path):
    config = {"name": "several", "model": tiny_llama, "memory": {"probe": False}}
    with Served(tmp_path, config | {"replicas": 3}) as too_many:
        assert "it has room for 2" in too_many.failure()
    with Served(tmp_path, config | {"replicas": 2}) as served:
        served.await_output("replica 1: starting sglang")
        served.process.kill()
    assert run_tidegate("stop", "--name", "several").stdout == "Stopped several.\n"
    assert launchers(cluster.processes()) == [] and placement_groups() == []
