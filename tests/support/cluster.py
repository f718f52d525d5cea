"""A Ray head of one node, with no dashboard and Ray's default settings."""

import contextlib
import os
import subprocess
import sys
import tempfile
import uuid
from types import SimpleNamespace

import psutil
import pytest

from tests.support.serve import MARK, marked, require_isolation
from tidegate.workers.node.network import free_port
from tidegate.workers.runtimes.process import kill_all


@contextlib.contextmanager
def plain_cluster(*more_flags):
    """Yields what lists its processes and the agents that they have started, with RAY_ADDRESS set."""
    require_isolation()
    port = free_port()
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        flags = (
            f"--port={port} --num-cpus=2 --include-dashboard=false --object-store-memory={80 << 20} --temp-dir={folder}"
        )
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", *flags.split(), *more_flags]
        mark = uuid.uuid4().hex
        env = os.environ | {MARK: mark, "SPT_NOENV": "1"}
        with subprocess.Popen(start, env=env, stdout=subprocess.PIPE, text=True) as ray:
            head = psutil.Process(ray.pid)
            try:
                assert any("Ray runtime started" in line for line in ray.stdout)
                monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
                yield SimpleNamespace(processes=lambda: marked(mark))
            finally:
                kill_all([head, *head.children(recursive=True), *marked(mark)])
