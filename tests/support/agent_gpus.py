"""Give each rank of a CPU engine a loaded GPU, as far as the node's real agent can tell. NVML is a stand-in.

A file `clock_of_gpu_N` in the deployment's folder has the MHz of rank N's GPU.
"""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.support.nvml import Gpu, NvmlLibrary
from tidegate.adapters.domain.readings import Reading
from tidegate.workers.node.nvml import Nvml
from tidegate.workers.runtimes.usage import GpuWatch
from tidegate.workers.spec import GpuReading

GPUS = 8
_SITECUSTOMIZE = """\
import sys
if any(word.endswith(".agent") for word in sys.orig_argv[:4]):
    sys.path.append({root!r})
    from tests.support.agent_gpus import install
    install({folder!r})
"""


class _Library(NvmlLibrary):
    def __init__(self, folder: Path) -> None:
        super().__init__({f"GPU-{rank}": Gpu() for rank in range(GPUS)})
        self._folder = folder

    def _gpu(self, device: Any) -> Gpu:
        with contextlib.suppress(FileNotFoundError):
            return Gpu(clock_mhz=int((self._folder / f"clock_of_gpu_{device.value - 1}").read_text()))
        return Gpu()


def environment(folder: Path) -> dict[str, str]:
    """Return the variables under which the agent of `tidegate serve` has these GPUs."""
    (site := folder / "agent-site").mkdir()
    root = Path(__file__).parents[2]
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(root=str(root), folder=str(folder)))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


def install(folder: str) -> None:
    """The agent calls this as it starts."""
    init, readings = GpuWatch.__init__, GpuWatch.readings

    def readings_on_gpus(
        watch: GpuWatch, pids: Mapping[int, int], memory: Mapping[int, Reading]
    ) -> dict[int, GpuReading]:
        on_gpus = {rank: dataclasses.replace(memory[rank], source="cuda", pool=f"gpu:{rank}") for rank in memory}
        return readings(watch, pids, on_gpus)

    GpuWatch.__init__ = lambda watch: init(watch, lambda: Nvml(_Library(Path(folder))))
    GpuWatch.readings = readings_on_gpus
