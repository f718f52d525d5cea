"""In SGLang's HTTP server: abort the sequences that still give output after their clients have left."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from tidegate.adapters.aborting import clients
from tidegate.adapters.aborting.aborts import Aborts
from tidegate.adapters.patching.hooks import AdapterError, Hooks
from tidegate.adapters.sglang import targets


def hooks(aborts: Aborts) -> Hooks:
    return {targets.NEW_OUTPUT_STATE: clients.remember, targets.HANDLE_OUTPUTS: functools.partial(_handle, aborts)}


def _handle(
    aborts: Aborts, original: Callable[..., Any], manager: Any, recv_obj: Any, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.suppress(AdapterError, AttributeError):  # a build that is not like this serves without
        for request_id, finish_reason in zip(recv_obj.rids, recv_obj.finished_reasons, strict=False):
            if finish_reason is not None:
                aborts.forget(request_id)
            elif _can_abort(manager.rid_to_state, request_id) and aborts.is_due(request_id, time.monotonic()):
                # Its own `abort_request` sends nothing for a request that it has aborted once, or has forgotten.
                manager._dispatch_to_scheduler(targets.ABORT_INPUT.load()(rid=request_id))
    return original(manager, recv_obj, *args, **kwargs)


def _can_abort(states: dict[str, Any], request_id: str) -> bool:
    """The scheduler aborts every request whose id begins with the given one, and clients may choose their ids."""
    if not clients.is_abandoned(states.get(request_id)):
        return False
    return all(clients.is_abandoned(state) for other_id, state in states.items() if other_id.startswith(request_id))
