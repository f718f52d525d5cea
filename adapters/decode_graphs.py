"""CUDA graphs for generation code whose kernels depend on the position. Public; see docs/decode-graphs.md.

A sequence is replayed if it has no more steps than there are graphs, and starts as the captured one did. One that is
longer, or has another prompt length, shape, dtype or non-tensor argument, is captured in place of the old graphs. To
tell, the cache captures each sequence's first step and compares its operations, which costs several eager steps' time.
A sequence that stops early leaves only the graphs that it reached, so run the first one to its end.

Tensors may be nested in tuples, lists and dicts. Results are copies that stay valid, and have no gradient. A prefill
may go through the cache, after `begin_sequence(None)`.

`forward` must:

- Work on the current CUDA device, under PyTorch's native allocator, from one thread at a time.
- Keep device state in tensors that it writes in place. Otherwise the results are right, but nothing is replayed.
- Keep host-side state in attributes, closures, its module's globals, lists, dicts, sets or deques, which no other
  thread changes during a call. The inside of an iterator, an array or a C extension's object cannot be put back.
- Take as an argument any host value that changes only later steps, or goes only to a kernel that is launched directly,
  as Triton's are. Or else call `invalidate` when it changes.

A sequence goes on eagerly if a capture fails or passes `max_bytes`, or if a call in a replay differs from the captured
one or was not announced. After passing `max_bytes`, or two failed captures, like sequences stay eager until
`invalidate`.

`max_bytes` covers the pool, the static inputs and the driver's memory for the graphs. The call that passes it stays
over it until it returns. On older versions of PyTorch, freeing the pool frees cuBLAS's buffers of all streams, so no
other thread may be running a matmul then.

Inside a Tidegate rank that is under its floor, the governor frees the graphs. A replaying sequence keeps them until its
last announced step, so call `begin_sequence(None)` after one that stops early.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, ParamSpec, TypeVar, cast

if TYPE_CHECKING:
    from tidegate.adapters.graphs.decoder import Decoder

__all__ = ["DecodeGraphCache"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class DecodeGraphCache(Generic[Arguments, Result]):
    """Called as `forward` is. Keeps one graph for each decode position, in one pool, and replays them later.

    It keeps at most `max_positions` graphs, and between calls at most `max_bytes` of GPU memory.
    A replayed sequence leaves `forward`'s host-side state where it was, so set that state up anew for each sequence.
    Call it from one thread at a time.
    """

    def __init__(
        self, forward: Callable[Arguments, Result], max_positions: int, *, max_bytes: int | None = None
    ) -> None:
        if not callable(forward):
            raise TypeError(f"forward must be callable, not {type(forward).__name__}")
        self._forward = forward
        self._max_positions = _bound("max_positions", max_positions)
        self._max_bytes = None if max_bytes is None else _bound("max_bytes", max_bytes)
        self._decoder: Decoder | None = None

    @property
    def captured_positions(self) -> int:
        """The number of graphs that it keeps."""
        return self._decoder.captured_positions if self._decoder else 0

    def begin_sequence(self, num_decode_steps: int | None) -> None:
        """Call this after the prefill. The next call is the sequence's first decode step.

        The sequence runs eagerly if the count is None, not positive or above `max_positions`, or if there is no GPU.
        """
        steps = 0 if num_decode_steps is None else _integer("num_decode_steps", num_decode_steps)
        on_graphs = 0 < steps <= self._max_positions and self._max_bytes != 0
        if on_graphs and self._decoder is None and _has_gpu():
            from tidegate.adapters.graphs.decoder import Decoder

            self._decoder = Decoder(self._forward, self._max_bytes)
        if self._decoder:
            self._decoder.begin(steps if on_graphs else 0)

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._decoder is None:
            return self._forward(*args, **kwargs)
        return cast(Result, self._decoder.run(args, kwargs))

    def invalidate(self) -> None:
        """Free the graphs and their pool. A sequence that is under way finishes eagerly."""
        if self._decoder:
            self._decoder.invalidate()


def _has_gpu() -> bool:
    try:
        import torch
    except ImportError:
        return False
    # Only PyTorch's own allocator says how large a pool is.
    return bool(torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native")


def _integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _bound(name: str, value: int) -> int:
    if (bound := _integer(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, but is {bound}")
    return bound
