"""One decode step: capturing it, and replaying it on new tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tidegate.adapters.graphs.host_state import HostState, Place
from tidegate.adapters.graphs.pool import Pool
from tidegate.adapters.graphs.trace import Trace, Uncapturable, address
from tidegate.adapters.graphs.values import Call, identities, is_plain, rebuild


@dataclass(frozen=True)
class Outline:
    """What it takes to run a step's host code again and to check that run. It keeps none of the pool alive."""

    call: Call
    digest: int
    advances: frozenset[Place]


class Step:
    """Making one advances the host's state, also when that raises. The device's advances only with `replay`."""

    def __init__(self, forward: Callable[..., Any], call: Call, pool: Pool, before: HostState, trace: Trace) -> None:
        self._pool = pool
        self._inputs = [pool.static(wanted) for wanted in call.inputs]
        trace.take_inputs(self._inputs)
        args, kwargs = call.arguments(self._inputs)
        given = identities((args, kwargs))

        def work() -> Any:
            with trace:
                return forward(*args, **kwargs)

        self._graph, self._result = pool.capture(work)
        if identities((args, kwargs)) != given:
            raise Uncapturable("it changes a list or a dict among its arguments")
        self._shared: set[int] = set()
        constants: list[str] = []

        def note(value: Any) -> Any:
            if is_plain(value):
                constants.append(repr(value))
            return value

        def is_shared(value: Any) -> bool:
            if before.reaches(value):
                self._shared.add(id(value))
            return id(value) in self._shared

        rebuild(self._result, note, is_shared)  # now, while a result that cannot be copied does no harm
        self._outside = frozenset(trace.outside)
        self._written = frozenset(trace.written - trace.born - {0})
        self.driver_bytes = 0
        self.outline = Outline(call, hash((*trace.operations, *constants)), before.changed())

    def instantiate(self) -> None:
        self.driver_bytes = self._pool.instantiate(self._graph)

    def accepts(self, call: Call, tensors: Sequence[torch.Tensor]) -> bool:
        return call.key == self.outline.call.key and self.works_on_copies(tensors)

    def works_on_copies(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Return False if an argument's memory is written under one name and also known under another."""
        addresses = [address(tensor) for tensor in tensors]
        for given, static in zip(addresses, self._inputs, strict=True):
            has_other_name = given in self._outside or addresses.count(given) > 1
            if given in self._written or (has_other_name and address(static) in self._written):
                return False
        return True

    def replay(self, tensors: Sequence[torch.Tensor]) -> Any:
        pairs = list(zip(self._inputs, tensors, strict=True))
        with torch.inference_mode():  # the one mode in which every kind of tensor can be written
            for static, tensor in pairs:
                static.copy_(tensor)
            self._graph.replay()
            for static, tensor in pairs:  # all of them, since a trace does not see what a Triton kernel writes
                if all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
                    tensor.copy_(static)
        with torch.no_grad():  # the next replay may overwrite any of the pool
            return rebuild(self._result, _copy, lambda value: id(value) in self._shared)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
