"""The cache of a guarded vLLM, on a GPU of 80 GiB with 55 GiB of weights and a floor of 2 GiB."""

from types import SimpleNamespace

import pytest

from tests.support.samples import GIB
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.messages import Capabilities
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm.ceiling import cache_bytes


def cache_gib(its_gib, limit_gib=None, stated=False, pin_gib=0, fraction=None, daemon_gib=0):
    rank, limit_bytes = Rank.__new__(Rank), limit_gib and limit_gib * GIB
    reading = Reading("cuda", "gpu", 80 * GIB, 25 * GIB, 55 * GIB, 55 * GIB, limit_bytes)
    rank.meter = SimpleNamespace(read=lambda: reading, clean_up=lambda: None, shared_bytes=daemon_gib * GIB)
    rank.settings, rank.capabilities = (
        SimpleNamespace(limit_bytes=limit_bytes, device="cuda"),
        Capabilities(floor_bytes=2 * GIB, kv_bytes=pin_gib * GIB, fraction=fraction),
    )
    cache = SimpleNamespace(kv_cache_memory_bytes=its_gib * GIB if stated else None)
    worker = SimpleNamespace(peak_activation_memory=3 * GIB, cudagraph_memory_estimate=GIB, cache_config=cache)
    worker.requested_memory = (its_gib + 59 - daemon_gib) * GIB
    return cache_bytes(rank, lambda _: its_gib * GIB, worker) / GIB


def test_its_own_figure_stands_unless_a_step_and_the_graphs_would_cross_the_floor():
    assert (cache_gib(14), cache_gib(14, limit_gib=78), cache_gib(21)) == (14, 14, 19)


def test_under_a_limit_it_keeps_a_margin_unless_the_size_is_stated():
    assert (cache_gib(14, 70), cache_gib(8, 70, stated=True), cache_gib(14, 70, pin_gib=8)) == (6, 8, 8)


def test_a_stated_size_is_not_cut_silently():
    with pytest.raises(MemoryError, match=r"9,216 MiB are left.*stated size is 10,240"):
        cache_gib(10, 70, stated=True)


@pytest.mark.parametrize("daemon_gib", [0, 55])
def test_a_fraction_holds_beside_the_floor_and_refuses_a_larger_pin(daemon_gib):
    assert [cache_gib(21, fraction=fraction, daemon_gib=daemon_gib) for fraction in (0.875, 1)] == [11, 19]
    assert cache_gib(11, pin_gib=8, fraction=0.875, daemon_gib=daemon_gib) == 8
    with pytest.raises(ValueError, match=r"memory\.fraction leaves 11,264 MiB .* memory\.kv is 12,288"):
        cache_gib(11, pin_gib=12, fraction=0.875, daemon_gib=daemon_gib)
