"""Wait for calls to several workers under one deadline."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

SECOND_LOOK_S = 0.5


def gather(calls: Mapping[int, Any], timeout_s: float) -> dict[int, Any]:
    """By worker: the result, or Ray's error. One that has not answered is left out."""
    references = list(calls.values())
    for wait_s in (timeout_s, SECOND_LOOK_S):  # the controller may itself have been suspended past the deadline
        ready = set(ray.wait(references, num_returns=len(references), timeout=wait_s)[0]) if references else set()
    return {index: _outcome(call) for index, call in calls.items() if call in ready}


def is_death(outcome: object) -> bool:
    """A worker that raises an exception lives, and one that Ray cannot reach just now may."""
    return isinstance(outcome, RayError) and not isinstance(outcome, RayTaskError | ActorUnavailableError)


def _outcome(call: Any) -> Any:
    try:
        return ray.get(call)
    except RayError as error:
        return error
