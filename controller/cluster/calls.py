"""Wait for calls to several workers under one deadline."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import exceptions

from tidegate.workers.agent.calls import AgentGone

SECOND_LOOK_S = 0.5
_DEATHS = (
    exceptions.ActorDiedError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.ActorUnschedulableError,
    exceptions.NodeDiedError,
    exceptions.OutOfMemoryError,
)


def gather(calls: Mapping[int, Any], timeout_s: float) -> dict[int, Any]:
    """Return each worker's result, or Ray's error. One that has not answered is left out."""
    references = list(calls.values())
    for wait_s in (timeout_s, SECOND_LOOK_S):  # the controller may itself have been suspended past the deadline
        ready = set(ray.wait(references, num_returns=len(references), timeout=wait_s)[0]) if references else set()
    return {index: _outcome(call) for index, call in calls.items() if call in ready}


def is_cut_off(outcome: object) -> bool:
    """Return whether the actor has died, or has found no agent. After any other error, both may still live."""
    if isinstance(outcome, exceptions.RayTaskError):
        return isinstance(outcome.cause, AgentGone)
    return isinstance(outcome, _DEATHS)


def gist(error: exceptions.RayError) -> str:
    cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    return f"{type(cause).__name__}: {cause}"


def _outcome(call: Any) -> Any:
    try:
        return ray.get(call)
    except exceptions.RayError as error:
        return error
