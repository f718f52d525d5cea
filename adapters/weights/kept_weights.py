"""A rank's side of the kept weights."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.keeping import slab_test
from tidegate.adapters.memory.host import host_pool
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.protocol.holding import Shelf
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.protocol.weights import MOST_HOST_SHARE, REFUSAL, WeightsLabel, WeightsState, weights_shelf
from tidegate.adapters.protocol.wire import restore
from tidegate.adapters.resizing.backing import why_no_reserve
from tidegate.adapters.weights.arena import Arena
from tidegate.adapters.weights.first_load import FirstLoad
from tidegate.adapters.weights.later_load import LaterLoad
from tidegate.adapters.weights.manifest import Unfit
from tidegate.adapters.weights.storages import can_be_moved


class KeptWeights:
    """A boot calls `open`, then `prepare`, `load` and `release_unused` for each model, and at last `confirm`.

    Nothing here fails a boot that loads the weights. One that adopts them fails at the least doubt, and the controller
    launches all ranks anew: a loader may exchange values between them, so that all must adopt or none.
    """

    def __init__(self, settings: Settings, rank: int, meter: Callable[[], Meter], on_news: Callable[[], None]) -> None:
        self._settings, self._rank, self._meter, self._on_news = settings, rank, meter, on_news
        self._shelf: Shelf | None = None
        self._label: WeightsLabel | None = None
        self._arena: Arena | None = None
        self._first: FirstLoad | None = None
        self._later: LaterLoad | None = None
        self._is_loading = self._is_confirmed = False
        self._loaded_ns, self._seconds = 0, 0.0

    @property
    def adopts(self) -> bool:
        return self._settings.weights.adopts

    @property
    def why_not(self) -> str:
        return self._shelf.problem if self._shelf else self._settings.weights.why_not

    @property
    def state(self) -> WeightsState:
        size_bytes = self._label.size_bytes if self._label and not self.why_not else 0
        duplicated_bytes = self._later.duplicated_bytes if self._later else 0
        return WeightsState(size_bytes, self.why_not, self._later is not None, self._seconds, duplicated_bytes)

    @property
    def is_untouched(self) -> bool:
        """Tell whether keeping them has changed nothing so far. A step that has failed may have left harm."""
        return not (self.adopts or self.why_not or self._loaded_ns)

    @property
    def adopted_bytes(self) -> int:
        """Return what was in use before this process began, and is its own all the same."""
        return self._label.size_bytes if self._label and self.adopts else 0

    def open(self, find_problem: Callable[[], str]) -> None:
        """`find_problem` says why this engine's weights cannot be kept."""
        if self.why_not:
            return
        self._shelf = Shelf(self._settings.holder_path, weights_shelf(self._rank))
        with self._step():
            if problem := find_problem():
                raise Unfit(problem)
            if not can_be_moved():
                raise Unfit("this PyTorch cannot give a tensor other memory")
            if self.adopts:
                self._label = restore(WeightsLabel, self._shelf.label())
                if self._label is None:
                    raise Unfit(self.why_not or "the agent no longer holds them")

    def prepare(self, floor_bytes: int) -> None:
        """Call this once the engine has chosen the rank's device. A rank that adopts maps and checks all weights."""
        import torch

        if self._shelf is None or self.why_not or self._first or self._later:
            return
        kind, meter = self._settings.device, self._meter()
        device = torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        kept_free_bytes = floor_bytes if meter.host_memory() else 0  # a GPU's own memory may run out for a moment
        with self._step():
            if self.adopts:
                arena = self._arena = Arena(device, self._shelf, adopts=True)
                self._later = LaterLoad(arena, device)
                meter.count_weights(self.adopted_bytes + arena.filler_bytes)
                return
            if problem := why_no_reserve(kind) or slab_test.node_problem(kind, self._shelf, meter):
                raise Unfit(f"the self-test of rank {self._rank} has failed: {problem}")
            arena = self._arena = Arena(device, self._shelf, adopts=False)
            self._first = FirstLoad(arena, device, meter, lambda: meter.read().usable_bytes - kept_free_bytes)

    def load(self, load_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Go around the engine's function that makes one model, reads its weights and post-processes them."""
        if self._is_loading or self._is_confirmed:
            return load_model(*args, **kwargs)
        self._is_loading = True
        try:
            if self._later:
                with self._step():
                    return self._later.load(lambda: load_model(*args, **kwargs))
            model = load_model(*args, **kwargs)
            self._loaded_ns = time.time_ns()
            if self._first and not self.why_not:
                with self._step():
                    self._first.loaded(model)
            return model
        finally:
            self._is_loading = False

    def construct(self, make_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Go around the engine's function that makes the model, with no weights in it yet."""
        model = make_model(*args, **kwargs)
        if self._is_loading and self._later:
            self._later.constructed(model)
        elif self._is_loading and self._first and not self.why_not:
            with self._step():
                self._first.constructed(model)
        return model

    def release_unused(self) -> None:
        """Call this after a collection of garbage, with no step running."""
        if self._first is None or self._is_confirmed:
            return
        if not self.why_not:
            with self._step():
                self._first.release_unused(is_kept=True)
        if self.why_not:
            self._first.release_unused(is_kept=False)

    def confirm(self) -> None:
        """Call this after the warm-up. Only then can another generation adopt the weights."""
        if self._first or self._later:
            self._meter().clean_up()
            self.release_unused()
        self._is_confirmed = True
        with self._step():
            if self._later:
                self._later.confirm()
            elif self._shelf and not self.why_not:
                if self._first is None:
                    raise Unfit("the engine has loaded them in a way that Tidegate does not know")
                self._label = WeightsLabel(self._first.confirm(), self._loaded_ns)
                self._shelf.set_label(dataclasses.asdict(self._label))

    def verify(self) -> None:
        """Check adopted weights again, if another generation has run on them since. Raise if one has changed."""
        if self._later and self._arena:
            with self._step():
                self._arena.verify()

    @property
    def can_be_moved(self) -> bool:
        """Tell whether they are kept, and would free memory by a move to the host."""
        return self._label is not None and not self.why_not and self._meter().host_memory() is None

    @property
    def are_on_host(self) -> bool:
        return self._arena is not None and self._arena.is_on_host

    def move_to_host(self, floor_bytes: int) -> int:
        """Return what they still take of the rank's memory, as `move_back` does.

        They stay if the host, or this container, would be left with too little.
        """
        assert self._arena is not None
        left_bytes = max(floor_bytes, round(host_pool().available_bytes * (1 - MOST_HOST_SHARE)))
        self._arena.move_to_host(lambda: host_pool().available_bytes - left_bytes)
        return self._arena.filler_bytes if self.are_on_host else self._meter().weights_bytes

    def move_back(self) -> int:
        assert self._arena and self._shelf and self._label
        self._arena.move_back()
        self._shelf.set_label(dataclasses.asdict(self._label))
        return self._label.size_bytes + self._arena.filler_bytes

    def give_up(self, reason: str) -> None:
        """Have the agent let go. This process goes on with the same memory."""
        if self._shelf and not self.why_not:
            self._shelf.abandon(reason)
            self._on_news()

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Unfit) else f"{type(error).__name__}: {error}"
            if self.adopts:
                raise Unfit(f"{REFUSAL}: {reason}") from error
            self.give_up(reason)
        finally:
            self._seconds += time.monotonic() - started
