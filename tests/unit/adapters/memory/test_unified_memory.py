"""A GPU that shares the host's memory, with stand-in readings."""

import dataclasses
import queue
from types import SimpleNamespace

import pytest

from tests.support.samples import CUSHION, GIB, KNOBS, MIB, offer, own_gpus, reading, write_files
from tidegate.adapters.memory import boot_guard
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.meter import CudaMeter
from tidegate.adapters.protocol.messages import Claim
from tidegate.controller.budget import claims
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.config.values import KvPin
from tidegate.controller.tuning.rule import Allowed, Needs, RankMemory, Readings, decide


class IntegratedTorch:
    """Stands in for a GPU that shares the host's memory, and whose driver will not say how much is free."""

    def __init__(self, reserved_gib=0):
        self.cuda, self.fraction, self.reserved = self, 1.0, int(reserved_gib * GIB)

    def current_device(self):
        return 0

    def get_device_properties(self, device):
        return SimpleNamespace(is_integrated=1, total_memory=121 * GIB)

    def mem_get_info(self, device):
        raise RuntimeError("NVML_ERROR_NOT_SUPPORTED")

    def memory_stats_as_nested_dict(self, device):
        return {
            name: {"all": {"current": self.reserved, "peak": self.reserved}}
            for name in ("reserved_bytes", "allocated_bytes")
        }

    def reset_peak_memory_stats(self, device):
        pass

    def get_per_process_memory_fraction(self, device):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, device):
        self.fraction = fraction


@pytest.fixture
def spark(tmp_path):
    def meter(available_gib, free_gib, cgroup_used_gib=None, torch=None, cma_gib=0):
        sizes = {"MemTotal": 121, "MemFree": free_gib, "MemAvailable": available_gib, "CmaFree": cma_gib}
        files = {"proc/meminfo": "".join(f"{name}: {int(gib * MIB)} kB\n" for name, gib in sizes.items())}
        if cgroup_used_gib is not None:
            files |= {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.stat": "anon 1\n"}
            files |= {"sys/fs/cgroup/memory.max": 8 * GIB, "sys/fs/cgroup/memory.current": int(cgroup_used_gib * GIB)}
        write_files(tmp_path, files)
        return CudaMeter(torch or IntegratedTorch(), None, tmp_path)

    return meter


def test_an_integrated_gpu_goes_by_the_hosts_available_memory_and_shows_both_readings(spark):
    memory = spark(available_gib=110, free_gib=70, cgroup_used_gib=0.4).read()
    assert (memory.source, memory.available_bytes, memory.free_bytes) == ("host", 110 * GIB, 70 * GIB)
    assert agree({0: offer(memory)}, BudgetRequest(2 * GIB, KvPin(bytes=97 * GIB))).kv_tokens == 97 * 16384


def test_page_cache_in_the_way_of_the_kv_cache_gets_a_warning(spark):
    offers = {0: offer(spark(available_gib=22, free_gib=0.8).read())}
    (warning,) = claims.page_cache_warnings(offers, agree(offers, BudgetRequest(2 * GIB)).kv_tokens)
    assert "22.00 GiB available but only 819 MiB free" in warning
    assert not list(claims.page_cache_warnings(own_gpus(22), 16384))


@pytest.mark.parametrize(("available_gib", "cgroup_used_gib", "source"), [(1.2, 0.4, "host"), (60, 7.9, "cgroup")])
def test_a_full_host_is_critical_in_an_empty_cgroup_and_the_reverse(spark, available_gib, cgroup_used_gib, source):
    knobs = dataclasses.replace(KNOBS, floor_bytes=1536 * MIB)
    sample = Governor(spark(available_gib, 1, cgroup_used_gib), knobs, Claim(GIB)).sample()
    memory = RankMemory(sample.headroom_bytes, sample.reading.usable_bytes, 0)
    state, reason = decide(Allowed(), 0, Readings({0: memory}), Needs(CUSHION, MIB), None)
    assert (sample.reading.source, state.reserve_bytes, state.hold) == (source, 0, True) and "under the floor" in reason


def test_the_allocator_is_capped_under_the_floor_of_unified_memory_and_a_lower_cap_stays(spark):
    meter = spark(available_gib=12, free_gib=12, torch=(torch := IntegratedTorch(reserved_gib=100)))
    (claim,) = claims.claims({0: meter.read()}, 2 * GIB)
    meter.cap(claim.cap_bytes)
    assert torch.fraction * 121 == pytest.approx(110)
    torch.fraction = 0.5
    meter.cap(claim.cap_bytes)
    assert torch.fraction == 0.5
    assert [c.cap_bytes for c in claims.claims({0: reading(9), 1: reading(9, limit_gib=16)}, GIB)] == [None, 16 * GIB]


def test_kept_weights_and_a_mapped_cache_count_as_the_ranks_and_the_cap_follows_the_cache(spark):
    meter = spark(20, 20, torch=(torch := IntegratedTorch(reserved_gib=2)))
    meter.count_weights(60 * GIB)
    meter.cap(100 * GIB)
    assert (meter.read().reserved_bytes, torch.fraction) == (62 * GIB, 40 / 121)
    for cache_gib in (30, 5):
        meter.count_mapped(cache_gib * GIB)
        assert (meter.usage(), torch.fraction) == (((62 + cache_gib) * GIB,) * 2, (40 - cache_gib) / 121)


@pytest.mark.parametrize(("available_gib", "usable_gib", "free_gib"), [(50, 41, 11), (8, 0, 0)])
def test_free_cma_pages_are_not_available_to_the_gpu(spark, available_gib, usable_gib, free_gib):
    memory = spark(available_gib, min(20, available_gib), cma_gib=9).read()
    assert (memory.available_bytes, memory.free_bytes) == (usable_gib * GIB, free_gib * GIB)


def test_a_load_may_not_cross_the_floor_and_the_rest_of_a_boot_may_borrow_half_of_it(spark):
    def breaches(available_gib):
        meter = spark(available_gib, 1)
        in_load = boot_guard.breach_in_load(meter.read(), 6 * GIB)
        return bool(in_load), bool(boot_guard.breach_after_load(meter.host_memory(), 6 * GIB))

    assert [breaches(gib) for gib in (6, 5.9, 3, 2.9)] == [(False, False), (True, False), (True, False), (True, True)]
    assert boot_guard.breach_after_load(reading(0), 6 * GIB) is None


def test_the_guard_after_the_load_ends_a_rank_with_no_call_of_cuda(spark):
    meter, causes = spark(1, 1, torch=(torch := IntegratedTorch())), queue.SimpleQueue()
    torch.memory_stats_as_nested_dict = None
    with boot_guard.after_load(meter, 6 * GIB, causes.put):
        assert "the host has 1,024 MiB available, and memory.floor is 6,144 MiB" in causes.get(timeout=30)
