"""Which calls are captured, replayed or run eagerly, so that `forward` never runs on stale host-side state.

A capture advances the host's state, and the replay that follows it the device's, so a sequence that captures can turn
eager at any step. A sequence that replays leaves the host behind, and has to catch up before it can.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tidegate.adapters.graphs.host_state import HostState
from tidegate.adapters.graphs.recording import Recording
from tidegate.adapters.graphs.step import Outline, Step
from tidegate.adapters.graphs.trace import Trace, Uncapturable
from tidegate.adapters.graphs.values import Call, take_apart
from tidegate.adapters.memory import pools

TRIES = 2  # a first capture may fail only because a library sets itself up, which the eager step then does
_EAGER = object()

logger = logging.getLogger("tidegate")


class Decoder:
    def __init__(self, forward: Callable[..., Any], max_bytes: int | None) -> None:
        self._forward = forward
        self._max_bytes = max_bytes
        self._recording = Recording(forward)
        self._position = self._steps = 0  # calls are on graphs while the first is under the second
        self._first_key: object = None
        self._skipped: list[Outline] = []  # the steps that the device is ahead of the host
        self._start: HostState | None = None  # of a sequence that replays
        self._limit: tuple[object, int] | None = None  # a first call, and the most steps worth trying after it
        self._failures = 0
        self._awaited_bytes: int | None = None  # under pressure: the spare memory at which graphs are allowed again
        self._warned: set[str] = set()
        pools.register(self)

    @property
    def captured_positions(self) -> int:
        return len(self._recording.steps)

    @property
    def usage(self) -> pools.Usage:
        return self._recording.usage

    def begin(self, steps: int) -> None:
        """Start a sequence of that many steps on graphs. With 0 the sequence is eager."""
        with pools.lock:
            self._position = 0
            self._steps = steps
            self._skipped = []
            self._start = None
            self._yield_to_pressure()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._position < self._steps or self._skipped:
            with pools.lock:
                steps = self._steps
                self._steps = 0  # after an error too, the rest is eager
                result = self._on_graph(steps, args, kwargs) if self._position < steps else _EAGER
                if result is not _EAGER:
                    self._yield_to_pressure()
                    return result
                if self._skipped:
                    self._catch_up()
        return self._forward(*args, **kwargs)

    def invalidate(self) -> None:
        with pools.lock:
            self._limit = None
            self._failures = 0
            self._recording.free()
            if self._position:
                self._steps = 0

    def fit_within(self, spare_bytes: int) -> bool:
        """Give the graphs up under pressure, and return whether that freed any. The governor calls from any thread."""
        if spare_bytes < 0:
            self._awaited_bytes = max(self._awaited_bytes or 0, self.usage.total_bytes)
        elif spare_bytes >= (self._awaited_bytes or 0):  # or else the next capture would cross the floor again
            self._awaited_bytes = None
        return self._yield_to_pressure()

    def _yield_to_pressure(self) -> bool:
        if self._awaited_bytes is None or (self._skipped and self._position < self._steps):
            return False
        had_graphs = bool(self._recording.steps)
        self._steps = 0
        self._recording.give_up()
        return had_graphs

    def _on_graph(self, steps: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, tensors = take_apart((args, kwargs))
        recording = self._recording
        position = self._position
        device = torch.cuda.current_stream().device
        if any(tensor.device != device or tensor.layout != torch.strided for tensor in tensors):
            self._warn(f"a tensor argument is not a dense tensor on {device}, so the sequence runs eagerly")
            return _EAGER
        if not position:
            self._first_key = call.key
            if self._limit and self._limit[0] == call.key and steps > self._limit[1]:
                return _EAGER
            if not recording.can_serve(steps, call, tensors):
                recording.free()
        if not self._skipped:
            return self._capture(steps, call, tensors, Trace(device))
        if recording.steps[position].accepts(call, tensors):
            return self._replay(steps, tensors)
        del recording.steps[position:]  # so that the next sequence captures
        return _EAGER

    def _capture(self, steps: int, call: Call, tensors: Sequence[torch.Tensor], trace: Trace) -> Any:
        """Every sequence's first step comes here, since a prompt's length may be in no argument.

        If that step's kernels are the recorded ones, its capture is undone and the sequence replays.
        """
        recording = self._recording
        position = self._position
        before = HostState([self._forward, call.others])  # keeps what `forward` drops until the graph has run
        step = self._attempt(call, tensors, before, trace)
        if isinstance(step, str):
            self._fall_back(step, call, before, trace)
            return _EAGER
        fitting = max(position, len(recording.steps) - 1)
        if not position and recording.starts_with(step) and self._fits():
            before.restore()
            self._start = before
        else:
            recording.keep(position, step, trace)
        del step
        if recording.hands_on_tensors:
            self._warn("forward keeps a tensor that it allocates for its next step, so these graphs serve only once")
        result = self._replay(steps, tensors)
        if not self._fits():
            recording.free()
            self._steps = 0
            self._limit = (self._first_key, fitting)
            self._warn(f"max_bytes is enough for {fitting} positions, so longer sequences run eagerly")
        return result

    def _replay(self, steps: int, tensors: Sequence[torch.Tensor]) -> Any:
        result = self._recording.steps[self._position].replay(tensors)
        if self._start is not None:
            self._skipped.append(self._recording.steps[self._position].outline)
        self._position += 1
        self._steps = steps
        return result

    def _fits(self) -> bool:
        self._recording.measure()
        return self._max_bytes is None or self.usage.total_bytes <= self._max_bytes

    def _attempt(self, call: Call, tensors: Sequence[Any] | None, before: HostState, trace: Trace) -> Step | str:
        """Capture a step, which without tensors is for the host alone.

        A failure comes back as text, since an exception's frames would keep the pool alive.
        """
        try:
            step = self._recording.capture(call, before, trace)
            if tensors is not None:
                if not step.works_on_copies(tensors):
                    raise Uncapturable("it writes to an argument's memory, which it also reaches in another way")
                if self._position or not self._recording.starts_with(step):
                    step.instantiate()
        except BaseException as error:
            before.restore()
            if isinstance(error, Exception):
                return f"{type(error).__name__}: {error}".splitlines()[0]
            self._recording.free()
            raise
        return step

    def _fall_back(self, cause: str, call: Call, before: HostState, trace: Trace) -> None:
        self._recording.free()
        if trace.operations:  # if all that `forward` advanced is back, a second run starts as the first did
            again = Trace(torch.cuda.current_stream().device)
            self._attempt(call, None, before, again)
            before.restore()
            self._recording.free()
            if any(first != second for first, second in zip(trace.operations, again.operations, strict=False)):
                self._limit = (self._first_key, self._position)
                raise RuntimeError(
                    f"The capture of decode position {self._position} failed ({cause}), and it advanced host-side "
                    "state that cannot be put back, such as an iterator. Start the sequence again; it will run eagerly."
                )
        self._failures += 1
        if self._failures >= TRIES:
            self._limit = (self._first_key, self._position)
        self._warn(f"the capture of position {self._position} failed, so the sequence runs eagerly: {cause}")

    def _catch_up(self) -> None:
        """Run the host code of the replayed steps, under captures that are thrown away."""
        assert self._start is not None
        skipped = self._skipped
        recording = self._recording
        advanced = frozenset().union(*(outline.advances for outline in skipped))
        moved = self._start.changed()
        now = HostState([self._forward, [outline.call.others for outline in skipped]])
        caught_up = all(self._repeat(outline, now) for outline in (skipped if advanced else skipped[:1]))
        if not caught_up:
            now.restore()
        if not recording.steps:
            recording.free()
        recording.measure()
        # A caller who has set the state, as before a prefill, has put it where it should be.
        if not caught_up and not (moved & advanced if advanced else moved):
            raise RuntimeError(
                "This call cannot be replayed, and forward's host-side state cannot be brought up to position "
                f"{len(skipped)}. Start the sequence again; after begin_sequence(None) it runs eagerly."
            )
        self._skipped = []
        self._start = None

    def _repeat(self, outline: Outline, now: HostState) -> bool:
        step = self._attempt(outline.call, None, now, Trace(torch.cuda.current_stream().device))
        if isinstance(step, str):
            self._recording.free()
            return False
        return step.outline.digest == outline.digest

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("DecodeGraphCache: %s", message)
