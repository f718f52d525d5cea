"""An adapter for the tests of kept weights. While FAULT_FOLDER/unreadable exists, a process that reads a large tensor
of a checkpoint dies of it. And vLLM multiplies with PyTorch, as on a GPU, and not with oneDNN's own copies."""

import ctypes
import mmap
import os
from pathlib import Path

import torch

from tidegate.adapters.weights.storages import LARGE_BYTES

UNREADABLE = Path(os.environ["FAULT_FOLDER"], "unreadable")


def unreadable(tensor):
    if tensor.nbytes < 2 * LARGE_BYTES or not UNREADABLE.exists():  # two ranks each take a half
        return tensor
    trap = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(trap.data_ptr()), ctypes.c_size_t(tensor.nbytes), 0) == 0
    return trap


def install(module):
    if not hasattr(module, "DefaultModelLoader"):
        module._supports_onednn = False
        return
    iterator = module.DefaultModelLoader._get_weights_iterator

    def trapped(*args, **kwargs):
        return ((name, unreadable(tensor)) for name, tensor in iterator(*args, **kwargs))

    module.DefaultModelLoader._get_weights_iterator = trapped
