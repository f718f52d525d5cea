"""Failures that operators have reported, each as a small input with the right outcome.

Those that need running ranks are in test_governing.py, test_rank_boot.py and the engine tests.
"""

import dataclasses
from types import SimpleNamespace

import pytest

from tests.support.samples import CUSHION, GIB, KNOBS, MIB, offer, own_gpus, probed, reading
from tidegate.adapters.admission import step_tokens
from tidegate.adapters.costs import Costs
from tidegate.adapters.governor import Governor
from tidegate.adapters.messages import Claim, EngineFigures
from tidegate.adapters.meter import CudaMeter
from tidegate.adapters.settling import settled
from tidegate.controller.budget import rooms
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.config import KvPin
from tidegate.controller.errors import Refusal
from tidegate.controller.knobs import Range, knob_ranges
from tidegate.controller.pacing import Pace
from tidegate.controller.tuner import FULL, Need, RankMemory, Readings, TunerState, tune


def knobs_for(cost, usable_bytes, largest_chunk, context_tokens):
    costs = {0: Costs(probed(cost, context_tokens, chunk_tokens=largest_chunk))}
    pace = Pace({0: Need(usable_bytes)}, costs, Range(256, largest_chunk, 256), 256, context_tokens, 2 * GIB)
    return dataclasses.replace(KNOBS, chunk_tokens=largest_chunk, limits=pace.limits(FULL, None, 2 * GIB)[0])


def test_1_chunks_shrink_as_the_prefix_grows_and_the_first_on_a_cached_prefix_too():
    knobs = knobs_for(lambda chunk, prefix: chunk * prefix, 1280 * MIB, 4096, 1 << 20)
    assert step_tokens(knobs, None, 100_000) == 4096
    assert step_tokens(knobs, None, 800_000) == step_tokens(knobs, None, 800_000, new_prompt_tokens=810_000) == 1536


def test_2_an_empty_cache_is_no_sign_that_a_large_chunk_is_safe():
    knobs = knobs_for(lambda chunk, prefix: 40 * 1024 * chunk, 288 * MIB, 16384, 65536)
    assert 6144 < step_tokens(knobs, None, 0, new_prompt_tokens=20_000) <= 7168


def test_3_the_prefixes_in_one_batch_add_up():
    knobs = knobs_for(lambda chunk, prefix: 4 * chunk * prefix, 512 * MIB, 2048, 131072)
    assert step_tokens(knobs, None, 30_000) == 2048
    assert step_tokens(knobs, 90_000, 30_000) == step_tokens(knobs, None, 120_000) == 1024
    assert step_tokens(knobs, 300_000, 30_000) == 0


def test_4_a_gather_that_the_engines_profile_misses_comes_out_of_the_cache():
    profile = EngineFigures(peak_bytes=GIB)
    stock_kv_bytes = 20 * GIB - profile.peak_bytes - 140 * MIB
    dcp = probed(lambda chunk, prefix: (GIB + 256 * MIB * (prefix > 0)) * chunk / 4096, 65536, chunk_tokens=4096)
    offers = {0: offer(reading(20), context_tokens=65536, probed=dcp, engine=profile)}
    budget = agree(offers, Wishes(GIB, max_chunk_tokens=4096))
    assert budget.min_chunk_tokens == 4096 and stock_kv_bytes - budget.ranks[0].kv_bytes >= 116 * MIB + GIB


def test_6_a_shape_that_would_cross_the_floor_never_runs_and_is_marked_extrapolated():
    def cost(chunk, prefix):
        return 9 * GIB * chunk * (chunk + prefix) / (2048 * 131072)

    climbed = probed(cost, 131072, reading(6), 2 * GIB)
    assert 2 * GIB < max(measurement.live_bytes for measurement in climbed.measured) <= 4 * GIB
    peak = Costs(climbed).worst_prefill(2048, 131072)
    assert peak.extrapolated and 9 * GIB <= peak.live_bytes <= 10 * GIB
    budget = agree({0: offer(reading(6), 1024, context_tokens=131072, probed=climbed)}, Wishes(2 * GIB))
    assert budget.ranks[0].item("transient").bytes < 4 * GIB


def test_7_a_context_that_does_not_fit_is_refused_with_the_rank_the_shortfall_and_what_fits():
    asked = round(13.46 * GIB / 65536)
    with pytest.raises(Refusal, match=r"needs 13.46 GiB .* rank 0 is 1.08 GiB short; a context of 202,832 tokens fits"):
        agree(own_gpus(12.38, 16.93), Wishes(0, context_tokens=asked))


def test_8_a_pinned_size_gives_the_same_blocks_whatever_a_boot_finds():
    sizes = {agree(own_gpus(gib), Wishes(0, KvPin(bytes=int(13.46 * GIB)))).kv_tokens for gib in (16.93, 17.59, 18.13)}
    assert sizes == {220528}


def test_9_the_budget_waits_for_a_compiler_to_exit():
    readings = iter(reading(70 - outside_gib) for outside_gib in (33, 33, 2, 2))
    memory = settled(lambda: next(readings), sleep=lambda seconds: None)
    assert agree({0: offer(memory)}, Wishes(0)).ranks[0].item("non_torch").bytes == 2 * GIB


def test_10_the_alignment_is_the_running_engines():
    flat = probed(lambda chunk, prefix: MIB * chunk, 65536, chunk_tokens=16384)
    budget = agree(own_gpus(12, page_tokens=4352, probed=flat), Wishes(0, None, 32768, 16384))
    assert budget.kv_tokens % 4352 == 0 and budget.chunk_tokens == 8704
    assert str(knob_ranges(16384, None, 4352, GIB, None)["chunk_tokens"]).startswith(
        "4352 to 13056 in multiples of 4352"
    )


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
    def meter(available_gib, free_gib, cgroup_used_gib=None, torch=None):
        sizes = {"MemTotal": 121, "MemFree": free_gib, "MemAvailable": available_gib}
        files = {"proc/meminfo": "".join(f"{name}: {int(gib * MIB)} kB\n" for name, gib in sizes.items())}
        if cgroup_used_gib is not None:
            files |= {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.stat": "anon 1\n"}
            files |= {"sys/fs/cgroup/memory.max": 8 * GIB, "sys/fs/cgroup/memory.current": int(cgroup_used_gib * GIB)}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))
        return CudaMeter(torch or IntegratedTorch(), None, tmp_path)

    return meter


def test_11_and_14_an_integrated_gpu_goes_by_the_hosts_available_memory_and_shows_both_readings(spark):
    memory = spark(available_gib=110, free_gib=70, cgroup_used_gib=0.4).read()
    assert (memory.source, memory.available_bytes, memory.free_bytes) == ("host", 110 * GIB, 70 * GIB)
    assert agree({0: offer(memory)}, Wishes(2 * GIB, KvPin(bytes=97 * GIB))).kv_tokens == 97 * 16384


def test_12_page_cache_in_the_way_of_the_kv_cache_gets_a_warning(spark):
    offers = {0: offer(spark(available_gib=22, free_gib=0.8).read())}
    (warning,) = rooms.page_cache_warnings(offers, agree(offers, Wishes(2 * GIB)).kv_tokens)
    assert "22.00 GiB available but only 819 MiB free" in warning
    assert not list(rooms.page_cache_warnings(own_gpus(22), 16384))


@pytest.mark.parametrize(("available_gib", "cgroup_used_gib", "source"), [(1.2, 0.4, "host"), (60, 7.9, "cgroup")])
def test_13_a_full_host_is_critical_in_an_empty_cgroup_and_the_reverse(spark, available_gib, cgroup_used_gib, source):
    knobs = dataclasses.replace(KNOBS, floor_bytes=1536 * MIB)
    sample = Governor(spark(available_gib, 1, cgroup_used_gib), knobs, Claim(GIB)).sample()
    memory = RankMemory(sample.headroom_bytes, sample.reading.usable_bytes, 0)
    state, reason = tune(TunerState(), 0, Readings({0: memory}), {0: Need(CUSHION)})
    assert (sample.reading.source, state.eighths) == (source, 0) and "under the floor" in reason


def test_15_the_allocator_is_capped_under_the_floor_of_unified_memory_and_a_lower_cap_stays(spark):
    meter = spark(available_gib=12, free_gib=12, torch=(torch := IntegratedTorch(reserved_gib=100)))
    (claim,) = rooms.claims({0: meter.read()}, 2 * GIB)
    meter.cap(claim.cap_bytes)
    assert torch.fraction * 121 == pytest.approx(110)
    torch.fraction = 0.5
    meter.cap(claim.cap_bytes)
    assert torch.fraction == 0.5
    assert [c.cap_bytes for c in rooms.claims({0: reading(9), 1: reading(9, limit_gib=16)}, GIB)] == [None, 16 * GIB]
