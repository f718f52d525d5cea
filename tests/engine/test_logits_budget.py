"""The kernels need a GPU, so this stops where the engine hands them their budget."""

import pytest

from tests.support.sglang_scripts import printed_by

pytestmark = pytest.mark.engine


def test_sglangs_indexers_take_a_new_budget_at_once_and_fill_it_in_the_probe(sglang_python, tmp_path):
    assert printed_by(sglang_python, "logits_hooks.py", tmp_path) == [2 << 30, 256 << 20, 256 << 20, 1024, 528]


def test_without_deepgemm_v4_scores_in_tiles_within_the_budget_and_selects_the_same(sglang_python, tmp_path):
    assert printed_by(sglang_python, "v4_tiles_on_cpu.py", tmp_path) == {
        "stock": [101],
        "torch": [[26, 26, 26, 23], True, True],
        "tilelang": [[26, 26, 26, 23], True, True],
        "probe": [32, 32, 32, 5],
        "graph": [101],
    }
