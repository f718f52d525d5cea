"""The kernels need a GPU, so this stops where the engine hands them their budget."""

import json
import os
import subprocess

import pytest

from tests.support.serve import IN_ENGINE
from tidegate.workers.runtimes.staging import stage_package

pytestmark = pytest.mark.engine


def test_sglangs_indexers_take_a_new_budget_at_once_and_fill_it_in_the_probe(sglang_python, tmp_path):
    stage_package(tmp_path)
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "SGLANG_USE_CPU_ENGINE": "1"}
    output = subprocess.check_output([sglang_python, IN_ENGINE / "logits_hooks.py"], env=env, text=True)
    assert json.loads(output.splitlines()[-1]) == [2 << 30, 256 << 20, 256 << 20, 1024, 528]
