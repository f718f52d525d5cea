"""The GPUs that CUDA finds on this node."""

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# In a process of its own, so that the worker never maps the driver. 18 asks whether the device is integrated.
ASK_CUDA = """
import ctypes
cuda, count, integrated = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
if not cuda.cuInit(0):
    cuda.cuDeviceGetCount(ctypes.byref(count))
    cuda.cuDeviceGetAttribute(ctypes.byref(integrated), 18, 0)
print(count.value, integrated.value)
"""


@dataclass(frozen=True)
class Gpus:
    count: int
    integrated: bool


def gpus(env: Mapping[str, str]) -> Gpus | None:
    """Return None if the driver's library is not found, which the engine's interpreter may still manage."""
    try:
        done = subprocess.run([sys.executable, "-IS", "-c", ASK_CUDA], env=env, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return read_gpus(done.stdout.decode(errors="replace"))


def pools_freed_memory(root: Path = Path("/")) -> bool:
    """From 590.44 on, the driver by default keeps the host pages that CUDA frees, and no count shows them as free."""
    try:
        parameters = (root / "proc/driver/nvidia/params").read_text()
    except OSError:
        return False
    return bool(re.search(r"^EnableSystemMemoryPools: *(0x)?0*[1-9a-f]", parameters, re.MULTILINE))


def read_gpus(output: str) -> Gpus | None:
    """Parse what `ASK_CUDA` prints."""
    try:
        count, integrated = map(int, output.split())
    except ValueError:
        return None
    return Gpus(count, bool(integrated))
