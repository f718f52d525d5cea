"""The meter on this process's real memory, and the governor on top of it."""

import ctypes
import dataclasses

import pytest

from tests.support.allocator import ModelGpu, prefill_step
from tests.support.samples import GIB, KNOBS, MIB, write_files
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.host import Pool, host_pool
from tidegate.adapters.memory.meter import CpuMeter
from tidegate.adapters.memory.profile import Span
from tidegate.adapters.memory.recorder import KEPT_STEPS, Recorder, Step, read_steps
from tidegate.adapters.protocol.messages import Claim
from tidegate.controller.budget.shares import shares


def test_a_release_returns_freed_heap_to_the_host():
    meter, libc = CpuMeter(None), ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [ctypes.c_void_p(libc.malloc(64 << 10)) for _ in range(2048)]
    for block in blocks:
        ctypes.memset(block, 1, 64 << 10)
    full = meter.read()
    for block in blocks:
        if block.value != max(blocks[0].value, blocks[-1].value):  # one at the top keeps free() from trimming
            libc.free(block)
    cached = meter.read()
    meter.release()
    assert full.allocated_bytes - cached.allocated_bytes > 16 * MIB
    assert cached.reserved_bytes - meter.read().reserved_bytes > 64 * MIB


@pytest.mark.parametrize(
    ("host_gib", "cgroup_used_gib", "expected"),
    [(1, 1, Pool("host", 64 * GIB, GIB)), (50, 8, Pool("cgroup", 8 * GIB, 100 * MIB))],
)
def test_the_tighter_of_host_and_cgroup_is_read_and_named(tmp_path, host_gib, cgroup_used_gib, expected):
    files = {
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {host_gib << 20} kB\n",
        "proc/self/cgroup": "0::/pod/engine\n",
        "sys/fs/cgroup/pod/engine/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": cgroup_used_gib * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {100 * MIB}\n",
    }
    write_files(tmp_path, files)
    assert host_pool(tmp_path) == expected


@pytest.mark.parametrize(
    ("spans", "releases"),
    [([(4096, 2048)], 0), ([(6144, 2048)], 1), ([(0, 64), (9000, 64)], 1), ([(0, 64), (9000, 1)], 0)],
)
def test_only_a_long_sequences_chunk_is_followed_by_a_release(spans, releases):
    governor = Governor(CpuMeter(None), KNOBS, Claim(GIB))
    governor.before_prefill(lambda: [Span(computed, new, computed + new) for computed, new in spans])
    governor.after_prefill()
    counts = governor.sample().counts
    assert (counts.prefill_steps, counts.releases, counts.faults) == (1, releases, 0)


def test_a_late_delivery_does_not_bring_back_older_knobs():
    governor = Governor(CpuMeter(None), KNOBS, Claim(GIB))
    governor.apply(dataclasses.replace(KNOBS, version=6, chunk_tokens=512))
    governor.apply(dataclasses.replace(KNOBS, version=4, chunk_tokens=1024))
    assert governor.knobs.chunk_tokens == 512


def test_cache_past_the_slack_is_released():
    gpu = ModelGpu(80 * GIB)
    governor = Governor(gpu, dataclasses.replace(KNOBS, empty_cache_tokens=0), Claim(80 * GIB))
    for prefix in range(0, 65536, 2048):
        governor.before_prefill(lambda prefix=prefix: [Span(prefix, 2048, 65536)])
        prefill_step(gpu.memory.malloc, gpu.memory.free, 2048, prefix)
        governor.after_prefill()
        assert gpu.memory.reserved <= KNOBS.empty_cache_slack_bytes
    assert 4 < governor.sample().counts.releases < 32


def test_the_recorder_keeps_the_last_steps_in_order(tmp_path):
    recorder, steps = Recorder(str(tmp_path / "steps")), [Step(n, 2048, 2048 * n, -n, 9) for n in range(21)]
    for step in steps:
        recorder.record(step)
    assert read_steps(str(tmp_path / "steps")) == tuple(steps[-KEPT_STEPS:]) and read_steps(str(tmp_path / "no")) == ()


@pytest.mark.parametrize(
    ("groups", "host_gib", "each_gib"), [("ab", 50, 8), ("aa", 50, 4), ("ab", 10, 5)], ids=["own", "one", "a full host"]
)
def test_cpu_ranks_split_a_limit_only_if_they_are_in_one_cgroup(tmp_path, groups, host_gib, each_gib):
    readings = {}
    for rank, group in enumerate(groups):
        files = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {host_gib << 20} kB\n"}
        files |= {"proc/self/cgroup": f"0::/{group}\n", f"sys/fs/cgroup/{group}/memory.stat": ""}
        files |= {f"sys/fs/cgroup/{group}/memory.max": 8 * GIB, f"sys/fs/cgroup/{group}/memory.current": 0}
        write_files(tmp_path, files)
        readings[rank] = dataclasses.replace(CpuMeter(None, tmp_path).read(), reserved_bytes=0)
    assert [share.free_bytes for share in shares(readings, 0).values()] == [each_gib * GIB] * 2


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/", "", "memory.max memory.current inactive_file active_file file_dirty"),
        (
            "4:memory:/",
            "memory/",
            "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file total_active_file total_dirty",
        ),
    ],
)
def test_all_of_a_cgroups_clean_page_cache_counts_as_available(tmp_path, membership, folder, names):
    limit, usage, inactive, active, dirty = names.split()
    files = {
        "proc/meminfo": f"MemTotal: {121 << 20} kB\nMemAvailable: {57 << 20} kB\n",
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{folder}{limit}": 32 * GIB,
        f"sys/fs/cgroup/{folder}{usage}": 32 * GIB,
        f"sys/fs/cgroup/{folder}memory.stat": f"{inactive} {GIB}\n{active} {27 * GIB}\n{dirty} {2 * GIB}\n",
    }
    write_files(tmp_path, files)
    assert host_pool(tmp_path) == Pool("cgroup", 32 * GIB, 26 * GIB)
