"""In vLLM's HTTP server: abort the sequences that still give output after their clients have left."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from tidegate.adapters.aborting import clients
from tidegate.adapters.aborting.aborts import Aborts
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.vllm import targets


def hooks(aborts: Aborts) -> Hooks:
    return {targets.NEW_OUTPUT_STATE: clients.remember, targets.PROCESS_OUTPUTS: functools.partial(_process, aborts)}


def _process(
    aborts: Aborts, original: Callable[..., Any], processor: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    processed = original(processor, engine_core_outputs, *args, **kwargs)
    with contextlib.suppress(AttributeError):  # a build that is not like this serves without
        for output in engine_core_outputs:
            state = processor.request_states.get(output.request_id)
            if output.finished:
                aborts.forget(output.request_id)
            elif clients.is_abandoned(state) and aborts.is_due(output.request_id, time.monotonic()):
                # The caller passes these to the scheduler, as it does after a stop string.
                processed.reqs_to_abort.extend(_release(processor, output.request_id, state))
    return processed


def _release(processor: Any, request_id: str, state: Any) -> list[str]:
    """End the request in the server, with all its choices. Return the ids that the scheduler knows them by."""
    if state is None:
        return [request_id]
    if state.parent_req is not None:
        request_id = state.parent_req.request_id
    return list(processor.abort_requests([request_id], internal=True))
