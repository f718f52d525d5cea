"""Let SGLang's official wheel run on a CPU.

It imports `sgl_kernel`, a CUDA-only package, at the top of many modules, but on its plain-torch path calls none of
it. Here those imports succeed and any call raises, so nothing can compute a wrong result.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tidegate.adapters.patching.imports import ImportWatcher

PACKAGE = "sgl_kernel"
_declared_operators: list[Any] = []  # torch withdraws them when their library object is collected


def install() -> None:
    """Does nothing in a build that has its kernels."""
    if importlib.util.find_spec(PACKAGE) is None:
        sys.meta_path.append(_AbsentKernels())
        ImportWatcher().after_import("torch", _declare_vision_operators)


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


def _declare_vision_operators(torch: ModuleType) -> None:
    """SGLang imports torchvision, whose CUDA wheel cannot load these two beside a CPU torch and then fails."""
    if torch.version.cuda is None:
        library = torch.library.Library("torchvision", "FRAGMENT")
        signature = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        library.define("nms" + signature)
        library.define("qnms" + signature)
        _declared_operators.append(library)
