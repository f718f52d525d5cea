"""Lets a rank wait in a collective for as long as another rank may compile.

PyTorch gives a collective 10 minutes on NCCL and 30 on Gloo, and then ends the process. Only those defaults are
raised, so a timeout in the operator's `engine_args` stands.
"""

import datetime
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import Hooks, Target

_DEFAULT_TIMEOUT = Target("torch.distributed.distributed_c10d", "_get_default_timeout")


def hooks(step_timeout_s: float) -> Hooks:
    def default_timeout(original: Callable[..., datetime.timedelta], *args: Any, **kwargs: Any) -> datetime.timedelta:
        return max(original(*args, **kwargs), datetime.timedelta(seconds=step_timeout_s))

    return {_DEFAULT_TIMEOUT: default_timeout}
