"""In a rank: the scheduler's calls about the disk, and the pause for a resize."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import targets
from tidegate.adapters.vllm.disk import limits


def require_support(rank: Rank, vllm_config: Any) -> None:
    """Stop the boot before the weights load, if the disk cannot be trusted with this engine."""
    if problem := limits.engine_problem(vllm_config, rank.checks_for_nan):
        raise AdapterError(problem)


def answer(method: str, *arguments: object) -> object:
    match method:
        case "refuse":
            raise AdapterError(*arguments)
        case "open":
            return _connector().worker.open()
        case "clear":
            return _connector().worker.transfers.clear()
    raise ValueError(f"{method} is no call about the disk")


@contextlib.contextmanager
def during_resize(method: str) -> Iterator[None]:
    """No copy runs while memory is mapped. A store's blocks may be free ones, which `settle` moves or unmaps."""
    connector = _connector()
    if method == "settle":
        connector.let_go_of_stores()
    with connector.worker.transfers.paused():
        yield


def _connector() -> Any:
    return targets.RANKS_CONNECTOR.load()()
