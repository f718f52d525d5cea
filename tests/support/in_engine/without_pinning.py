"""A user's adapter that lets SGLang's LoRAs and its overlapped loop run on a CPU, where no memory can be pinned."""

import functools
import os


def unpinned(make):
    @functools.wraps(make)
    def wrapper(*args, pin_memory=False, **kwargs):
        return make(*args, **kwargs)

    return wrapper


def install(module):
    torch = module.torch
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    # With another `zeros`, the cache cannot be resized. Only LoRAs need one.
    for name in ("tensor", "empty", *([] if "RESIZES" in os.environ else ["zeros"])):
        setattr(torch, name, unpinned(getattr(torch, name)))
