"""A replica on each of two emulated hosts, and the cable between them is cut until Ray gives the other host up."""

import contextlib
from pathlib import Path

import pytest
import yaml

from tests.support.hosts import HEAD, OTHER, TwoHosts
from tests.support.job import Job
from tests.support.serve import BOOT_TIMEOUT_S, eventually, prompt_of
from tidegate.workers.node import network
from tidegate.workers.runtimes.reaper import is_alive

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(4 * BOOT_TIMEOUT_S)]
PROMPT = prompt_of(100, seed=0)


@pytest.fixture
def job_on(tiny_llama, sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replica-hosts")

    def submit(*nodes):
        changes = {"parallel": {"tp": 1, "nodes": 1}, "replicas": 2, "listen": "0.0.0.0:8000"}
        changes |= {"placement": [{"address": node} for node in nodes], "memory": {"floor": "1GiB", "kv": "64MiB"}}
        job = Job(hosts, folder, sglang_python, tiny_llama, **changes)
        await_states(job, "ready", "ready")
        return job

    with TwoHosts(folder, [tmp_path_factory.getbasetemp(), Path(sglang_python).parents[1]]) as hosts:
        yield submit
        print(hosts.run("ray job logs chat").stdout)


def await_states(job, *states):
    def has_them():
        status = job.status()
        return status and tuple(replica["state"] for replica in status["replicas"]) == states

    eventually(has_them, BOOT_TIMEOUT_S, every_s=3)


@contextlib.contextmanager
def cut_off(job, replica):
    def is_given_up():
        return "waiting for a node" in job.cli("status", "--replica", replica).stdout

    job.hosts.ip(OTHER, "link set cable down")
    try:
        eventually(is_given_up, 300, every_s=5)
        yield
    finally:
        job.hosts.ip(OTHER, "link set cable up")


def test_the_other_replicas_node_has_the_gateway_while_the_first_node_is_lost(job_on):
    job = job_on(OTHER, HEAD)
    job.listen = f"{OTHER}:8000"
    tokens = job.greedy(PROMPT, 8)
    with cut_off(job, 0):
        job.listen = f"{HEAD}:8000"
        assert job.greedy(PROMPT, 8) == tokens
    await_states(job, "ready", "ready")
    assert not network.answers(f"http://{HEAD}:8000/health", errors_too=True)
    job.listen = f"{OTHER}:8000"
    assert job.greedy(PROMPT, 8) == tokens


def test_a_replica_that_is_retired_out_of_reach_ends_once_its_node_is_back(job_on):
    job = job_on(HEAD, OTHER)
    pid = yaml.safe_load(job.cli("status", "--json", "--replica", 1).stdout)["ranks"][0]["pid"]
    with cut_off(job, 1):
        (config := job.folder / "job/fewer.yaml").write_text(yaml.safe_dump(job.config | {"replicas": 1}))
        done = job.cli("apply", config)
        assert done.returncode == 0 and is_alive(pid), done.stdout + done.stderr
    eventually(lambda: not is_alive(pid), 300, every_s=2)
    assert job.greedy(PROMPT, 8)
