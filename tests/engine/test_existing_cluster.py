"""On a Ray cluster that is not Tidegate's own."""

import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.serve import Served, eventually, launchers, require_isolation, run_tidegate
from tidegate.workers.network import free_port
from tidegate.workers.process import kill_all

pytestmark = pytest.mark.engine


@pytest.fixture
def cluster(monkeypatch):
    require_isolation()
    port = free_port()
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        flags = (
            f"--port={port} --num-cpus=2 --include-dashboard=false --object-store-memory={80 << 20} --temp-dir={folder}"
        )
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", *flags.split()]
        with subprocess.Popen(start, stdout=subprocess.PIPE, text=True) as ray:
            head = psutil.Process(ray.pid)
            try:
                assert any("Ray runtime started" in line for line in ray.stdout)
                monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
                yield head
            finally:
                kill_all([head, *head.children(recursive=True)])


def test_workers_outlive_their_controller_until_they_are_stopped_by_name(cluster, tiny_llama, tmp_path):
    config = {"name": "orphan", "model": tiny_llama, "device": "cpu"}
    with Served(tmp_path, config) as first:
        first.await_output("starting sglang")
        first.process.kill()
    with Served(tmp_path, config) as second:
        assert "tidegate stop --name orphan" in second.failure()
    (engine,) = launchers(cluster.children(recursive=True))

    assert run_tidegate("stop", "--name", "orphan").stdout == "Stopped orphan.\n"
    assert not engine.is_running()
    eventually(lambda: "no deployment named orphan" in run_tidegate("stop", "--name", "orphan").stderr)
