"""What an engine uses of its node. The processes are real, and NVML has a stand-in."""

import dataclasses
import subprocess
import sys
import threading

from tests.support.nvml import Gpu, NvmlLibrary
from tests.support.samples import GIB, MIB, reading
from tests.support.serve import eventually
from tidegate.workers.node.nvml import Nvml
from tidegate.workers.runtimes.usage import GpuWatch, HostUsage
from tidegate.workers.spec import GpuReading

GROWS = (
    "import sys\nkept = []\nprint(flush=True)\nfor _ in sys.stdin: kept.append(b'x' * (64 << 20)); print(flush=True)"
)


def test_the_growth_of_a_descendant_counts_and_a_neighbours_does_not():
    def start():
        command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, GROWS]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        process.stdout.readline()
        return process

    with start() as engine, start() as neighbour:
        before_bytes = HostUsage().size_bytes(engine.pid)
        for process in (engine, neighbour, neighbour):
            process.stdin.write(b"\n")
            process.stdout.readline()
        assert 60 * MIB < HostUsage().size_bytes(engine.pid) - before_bytes < 70 * MIB
    assert HostUsage().size_bytes(engine.pid) is None


def test_each_rank_gets_the_reading_of_its_own_gpu_and_the_library_is_closed_with_the_launch():
    slow = Gpu(700, throttle_reasons=0x45, process_bytes={7: GIB, 11: 3 * GIB})
    library = NvmlLibrary({"GPU-a": Gpu(max_clock_mhz=None, process_bytes={10: (1 << 64) - 1}), "GPU-b": slow})
    memory = {rank: reading(1, pool=f"gpu:{uuid}") for rank, uuid in enumerate(("a", "b", "unknown"))}
    watch = GpuWatch(lambda: Nvml(library))
    assert eventually(lambda: watch.readings({0: 10, 1: 11, 2: 12}, memory)) == {
        0: GpuReading(2400, None, 96),
        1: GpuReading(700, 3003, 96, ("the power cap", "a thermal slowdown"), 3 * GIB),
    }
    watch.close()
    eventually(lambda: not library.is_open)


def test_an_integrated_gpu_is_the_hosts_only_one_and_a_cpu_rank_has_none():
    on_cpu = dataclasses.replace(reading(1, pool="host:a"), source="host")
    watch = GpuWatch(lambda: Nvml(NvmlLibrary({"GPU-a": Gpu(700)})))
    readings = eventually(
        lambda: watch.readings({0: 1, 1: 2}, {0: dataclasses.replace(on_cpu, free_bytes=1), 1: on_cpu})
    )
    watch.close()
    assert readings == {0: GpuReading(700, 3003, 96)}


def test_a_driver_that_hangs_holds_no_caller_up():
    library, is_called, may_return = NvmlLibrary({"GPU-0": Gpu()}), threading.Event(), threading.Event()
    library.nvmlDeviceGetClockInfo = lambda *_: is_called.set() or may_return.wait()
    watch = GpuWatch(lambda: Nvml(library))
    watch.readings({0: 1}, {0: reading(1)})
    assert is_called.wait(10) and watch.readings({0: 1}, {0: reading(1)}) == {}
    watch.close()
    may_return.set()
