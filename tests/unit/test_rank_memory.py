"""The meter on this process's real memory, and the governor on top of it."""

import ctypes

import pytest

from tests.support.samples import GIB, MIB
from tidegate.adapters.governor import Governor
from tidegate.adapters.host_memory import Pool, host_pool
from tidegate.adapters.messages import Knobs, decode, encode
from tidegate.adapters.meter import CpuMeter

KNOBS = Knobs(version=1, chunk_tokens=2048, empty_cache_tokens=8192, floor_bytes=GIB)


class BrokenRelease(CpuMeter):
    def release(self):
        raise RuntimeError("the driver is unwell")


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
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert host_pool(tmp_path) == expected


@pytest.mark.parametrize(
    ("spans", "releases"),
    [([(4096, 2048)], 0), ([(6144, 2048)], 1), ([(0, 64), (9000, 64)], 1), ([(0, 64), (9000, 1)], 0)],
)
def test_only_a_long_sequences_chunk_is_followed_by_a_release(spans, releases):
    governor = Governor(CpuMeter(None), KNOBS)
    governor.after_prefill(lambda: spans)
    assert (governor.sample().prefill_steps, governor.sample().releases) == (1, releases)


def test_a_late_delivery_does_not_bring_back_older_knobs():
    governor = Governor(CpuMeter(None), KNOBS)
    governor.apply(Knobs(3, 512, 8192, GIB))
    governor.apply(Knobs(2, 1024, 8192, GIB))
    assert governor.knobs.chunk_tokens == 512


def test_a_fault_is_counted_and_does_not_fail_the_step():
    governor = Governor(BrokenRelease(None), KNOBS)
    governor.after_prefill(lambda: [(9000, 2048)])
    sample = governor.sample()
    assert (sample.faults, sample.releases) == (1, 0)
    assert decode(encode(sample)) == sample
