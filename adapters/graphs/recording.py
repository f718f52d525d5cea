"""The graphs of one sequence, and their pool."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tidegate.adapters.graphs.host_state import HostState
from tidegate.adapters.graphs.pool import Pool, sweep
from tidegate.adapters.graphs.step import Step
from tidegate.adapters.graphs.trace import Trace
from tidegate.adapters.graphs.values import Call
from tidegate.adapters.memory.pools import Usage


class Recording:
    """Use it under `pools.lock`. A `Step` that lives on elsewhere keeps `free` from returning the pool."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._pool: Pool | None = None
        self._born: set[int] = set()
        self._outside: dict[int, weakref.ref[Any]] = {}
        self.steps: list[Step] = []
        self.hands_on_tensors = False  # a step reads what an earlier one allocated, as with a growing KV cache
        self.usage = Usage()

    def can_serve(self, steps: int, call: Call, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell whether a sequence that starts with this call may be the recorded one again."""
        return (
            steps <= len(self.steps)
            and not self.hands_on_tensors
            and self.steps[0].accepts(call, tensors)
            and self._outside_is_in_place()
        )

    def _outside_is_in_place(self) -> bool:
        for address, reference in self._outside.items():
            storage = reference()
            if storage is None or storage.data_ptr() != address:
                return False
        return True

    def starts_with(self, step: Step) -> bool:
        return bool(self.steps) and self.steps[0].outline.digest == step.outline.digest

    def capture(self, call: Call, before: HostState, trace: Trace) -> Step:
        """Capture a step without keeping it. If this raises, call `free` before the next."""
        if self._pool is None:
            self._pool = Pool()
        return Step(self._forward, call, self._pool, before, trace)

    def keep(self, position: int, step: Step, trace: Trace) -> None:
        if not position:
            self._forget()
        self.steps.append(step)
        if not self._born.isdisjoint(trace.outside):
            self.hands_on_tensors = True
        self._born |= trace.born
        self._outside |= trace.outside

    def measure(self) -> None:
        pool_usage = self._pool.usage() if self._pool else Usage()
        self.usage = pool_usage._replace(driver_bytes=sum(step.driver_bytes for step in self.steps))

    def free(self) -> None:
        """Call this from the thread that runs the model."""
        self.give_up()
        sweep()

    def give_up(self) -> None:
        """Free the graphs from any thread. Unlike with `free`, cuBLAS's workspace may stay."""
        pool = self._pool
        self._pool = None
        self.usage = Usage()
        if pool:
            pool.wait()
            self._forget()
            pool.close()

    def _forget(self) -> None:
        self.steps = []
        self._born = set()
        self._outside = {}
        self.hands_on_tensors = False
