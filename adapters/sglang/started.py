"""Let SGLang keep several prompts between their chunks, so that a short one can pass a long one.

It keeps them in a list, but looks only at the first, as `chunked_req`. Here that becomes the one whose turn it is. The
others keep their memory and their place in the list, as they do while decode steps run.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.sglang import targets


class StartedPrompts:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.paused: list[Any] = []
        self._may_show_none = False

    def install(self) -> None:
        scheduler = self._scheduler
        type(scheduler).chunked_req = property(lambda _: self._current())
        targets.ABORT_CHUNKED.wrap(self._abort)
        scheduler.chunked_reqs._abort = scheduler._abort_chunked  # it was bound before the hook
        targets.RETRACT.wrap(self._retract)
        targets.ADMITS_LORA.wrap(self._admits_lora)

    @contextlib.contextmanager
    def showing(self, request: Any) -> Iterator[None]:
        """Have SGLang see that request, or none. Afterwards it sees the one whose chunk it has to book."""
        self.paused = [other for other in self._scheduler.chunked_reqs if other is not request]
        self._may_show_none = True
        try:
            yield
        finally:
            self._may_show_none = False

    def need_all_places(self, admitted: int) -> bool:
        """Tell whether the paused prompts need what so many requests leave of a batch. A beam search may need any."""
        if any(request.beam_group is not None for request in self.paused):
            return True
        return bool(admitted < self._scheduler.get_admission_cap() <= admitted + len(self.paused))

    def retract_newest(self) -> None:
        """Send it back to the queue. Its chunks so far stay in the prefix cache."""
        with self.showing(list(self._scheduler.chunked_reqs)[-1]):
            self._scheduler._retract_batches([])

    def _current(self) -> Any:
        started = self._scheduler.chunked_reqs
        fallback = None if self._may_show_none else next(iter(started), None)
        return next((request for request in started if request not in self.paused), fallback)

    def _admits_lora(self, admits: Callable[..., bool], scheduler: Any, request: Any, loras: set[Any]) -> bool:
        """Loading a LoRA must not evict that of a paused prompt."""
        return admits(scheduler, request, loras | {other.lora_id for other in self.paused})

    def _abort(self, abort: Callable[..., None], scheduler: Any, message: Any) -> None:
        """SGLang notes one abort for its next step. A paused prompt has no chunk in flight, so that ends at once."""
        current = scheduler.chunked_req
        noted = scheduler._pending_chunked_abort_req, scheduler._pending_chunked_abort_reason
        for request in [other for other in scheduler.chunked_reqs if other is not current and other is not noted[0]]:
            scheduler._pending_chunked_abort_req = scheduler._pending_chunked_abort_reason = None
            with self.showing(request):
                abort(scheduler, message)
                scheduler.process_pending_chunked_abort()
        scheduler._pending_chunked_abort_req, scheduler._pending_chunked_abort_reason = noted
        with self.showing(current):
            abort(scheduler, message)

    def _retract(self, retract: Callable[..., None], scheduler: Any, batches: Any) -> None:
        """A pause that retracts the running requests, as before new weights, must leave no prompt's memory behind."""
        retract(scheduler, batches)
        for request in list(scheduler.chunked_reqs) if batches else ():
            with self.showing(request):
                retract(scheduler, [])
