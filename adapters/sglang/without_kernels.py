"""Let SGLang's official wheel run on a CPU.

It imports `sgl_kernel`, a CUDA-only package, at the top of many modules, but on its plain-torch path calls almost
none of it. Here those imports succeed and any call raises, so nothing can compute a wrong result. The one kernel that a
request can ask for, the hash of a seeded draw, is given in plain torch.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tidegate.adapters.patching.imports import ImportWatcher

PACKAGE = "sgl_kernel"
_LOW_32_BITS = 0xFFFFFFFF
_declared_operators: list[Any] = []  # torch withdraws them when their library object is collected


def install() -> None:
    """Does nothing in a build that has its kernels."""
    if importlib.util.find_spec(PACKAGE) is None:
        sys.meta_path.append(_AbsentKernels())
        # Some requests reach functions that torch would compile, which takes a C++ compiler and stalls the rank.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        watcher = ImportWatcher()
        watcher.after_import("torch", _declare_vision_operators)
        watcher.after_import("torch", _declare_seed_hash)


class _AbsentKernels(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        ours = name.split(".")[0] == PACKAGE and name != f"{PACKAGE}.scalar_type"  # SGLang has its own copy of that
        return ModuleSpec(name, self, is_package=True) if ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=lambda name: _refusing(module.__name__, name), is_arch_support_pdl=bool)


def _refusing(module: str, name: str) -> Callable[..., None]:
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"this model or option needs the kernel {module}.{name}, which has no CPU build here")

    return kernel


def _declare_seed_hash(torch: ModuleType) -> None:
    def murmur_hash32(seeds: Any, positions: Any, columns: Any) -> Any:
        seeds = seeds.to(torch.int64)[:, None]
        positions = positions.to(torch.int64)[:, None]
        return murmur3([seeds, seeds >> 32, positions, columns.to(torch.int64)[None, :]]).to(torch.uint32)

    library = torch.library.Library(PACKAGE, "FRAGMENT")
    library.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor col_indices) -> Tensor")
    library.impl("murmur_hash32_cpu", murmur_hash32, "CPU")
    _declared_operators.append(library)


def murmur3(words: Sequence[Any]) -> Any:
    """Returns MurmurHash3 of the low 32 bits of each word. The words are integers, or int64 tensors that broadcast."""

    def times(value: Any, factor: int) -> Any:
        return (value * factor) & _LOW_32_BITS

    def rotated(value: Any, bits: int) -> Any:
        return ((value << bits) | (value >> (32 - bits))) & _LOW_32_BITS

    state: Any = 0
    for word in words:
        state = state ^ times(rotated(times(word, 0xCC9E2D51), 15), 0x1B873593)
        state = (rotated(state, 13) * 5 + 0xE6546B64) & _LOW_32_BITS
    state = state ^ (4 * len(words))
    state = times(state ^ (state >> 16), 0x85EBCA6B)
    state = times(state ^ (state >> 13), 0xC2B2AE35)
    return state ^ (state >> 16)


def _declare_vision_operators(torch: ModuleType) -> None:
    """SGLang imports torchvision, whose CUDA wheel cannot load these two beside a CPU torch and then fails."""
    if torch.version.cuda is None:
        library = torch.library.Library("torchvision", "FRAGMENT")
        signature = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        library.define("nms" + signature)
        library.define("qnms" + signature)
        _declared_operators.append(library)
