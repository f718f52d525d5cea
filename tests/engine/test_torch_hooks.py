"""What Tidegate changes in PyTorch, with no engine around it."""

import json

import pytest

from tests.support.sglang_scripts import printed_by
from tidegate.adapters.sglang.without_kernels import murmur3

pytestmark = pytest.mark.engine


def test_a_rendezvous_store_listens_only_on_the_address_that_it_is_given(sglang_python, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert printed_by(sglang_python, "tcp_stores.py", tmp_path) == {
        "any port": ["127.0.0.2"],
        "shared with a process group": ["127.0.0.2"],
        "taken port": True,
    }


def test_a_seeded_draw_on_a_cpu_hashes_with_murmur3(sglang_python, tmp_path):
    assert (murmur3([0]), murmur3([0x87654321]), murmur3([0xFFFFFFFF])) == (0x2362F9DE, 0xF55B516B, 0x76293B50)
    seeds, positions, columns = [7, -1, 2**63 - 1], [0, 5, 1_000_000], [0, 1, 150_000]
    expected = [
        [murmur3([seed, seed >> 32, position, column]) for column in columns]
        for seed, position in zip(seeds, positions, strict=True)
    ]
    assert printed_by(sglang_python, "seed_hash.py", tmp_path, json.dumps([seeds, positions, columns])) == expected


@pytest.fixture(scope="module")
def waits(sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("waits")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return printed_by(sglang_python, "torch_waits.py", folder, folder)


def test_a_rank_waits_in_a_collective_for_as_long_as_another_may_compile(waits):
    assert (waits["stock"], waits["hooked"], waits["nccl_s"]) == (False, True, 3780)


def test_the_lock_of_a_killed_build_is_taken_over(waits):
    assert waits["killed before"] == waits["killed meanwhile"] == ["builds", "builds"]


def test_the_lock_of_a_living_build_stays_with_or_without_tidegate_in_its_owner(waits):
    assert waits["finishes"] == ["loads", "loads"]
