"""A cache's memory goes back to the driver and returns, at the addresses that a graph has captured."""

import json
import subprocess

import pytest

from tests.support.gpu import engine_python
from tests.support.serve import IN_ENGINE
from tidegate.workers.runtimes import staging

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


def test_kept_and_moved_blocks_are_read_and_the_others_are_zeros(tmp_path, monkeypatch):
    staging.stage_package(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    looks = json.loads(subprocess.check_output([engine_python("sglang"), "-P", IN_ENGINE / "backing_on_gpu.py"]))
    assert [look["read"] for look in looks] == [[[7, 299, 2500, 5, 0]], *[[[7, 299, 2500, 2999, 0]]] * 2]
    assert [look["mapped_mib"] for look in looks] == [4 * 142 + 18, 4 * (16 + 2) + 18, 4 * 192 + 18]
