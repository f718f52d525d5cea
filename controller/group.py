"""Calls to the workers of one generation, each with a deadline."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from tidegate.adapters.messages import Failure, Knobs, Measurement, Message
from tidegate.adapters.step_log import merged
from tidegate.controller.errors import EngineFailure, Lost
from tidegate.controller.units import show_bytes
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import Address, LaunchError, LaunchSpec, Layout, Remains, WorkerView

START_TIMEOUT_S = 300
CALL_TIMEOUT_S = 45
LOST_S = 20  # without an answer from the worker of a serving engine
LAST_WORDS_S = 0.5
ERROR_LOG_LINES = 30


class Group:
    def __init__(self, workers: Sequence[Any], addresses: Sequence[str], layout: Layout, generation: int) -> None:
        self._workers, self._layout = workers, layout
        self.addresses, self.generation = addresses, generation

    def node_of(self, rank: int) -> str:
        return self.addresses[self._worker_of(rank)]

    def free_port(self) -> int:
        return int(self._get({0: self._workers[0].free_port.remote()})[0])

    def clear(self, remains: Sequence[tuple[str, Remains]]) -> None:
        """Returns once the processes of earlier launches are gone, and their memory is back."""
        own = [([left for node, left in remains if node == address],) for address in self.addresses]
        for index, gone in enumerate(self._get(self._call_each("clear", own), START_TIMEOUT_S)):
            if not gone:
                raise EngineFailure(f"the old processes of {self.describe(index)} are killed, and have not ended")

    def inspect(self, specs: Sequence[LaunchSpec]) -> list[NodeFacts]:
        return self._get(self._call_each("inspect", [(spec,) for spec in specs]), START_TIMEOUT_S)

    def unreachable(self, first_port: int) -> list[dict[str, str]]:
        """By worker: the nodes that it cannot connect to, and why."""
        wanted = [(Address(host, 0 if index else first_port),) for index, host in enumerate(self.addresses)]
        return self._get(self._call_all("unreachable", self._get(self._call_each("listen", wanted))))

    def start(self, specs: Sequence[LaunchSpec]) -> list[Remains]:
        return self._get(self._call_each("start", [(spec,) for spec in specs]), START_TIMEOUT_S)

    def check(
        self, record: Callable[[list[WorkerView]], None], wait_s: float, timeout_s: float = CALL_TIMEOUT_S
    ) -> list[WorkerView]:
        """Observe all workers, and raise if anything is wrong with them."""
        record(views := self._observe(wait_s, None, timeout_s))
        if not any(view.troubles for view in views):
            return views
        time.sleep(LAST_WORDS_S)
        record(views := self._observe(0, None, timeout_s))
        # The others are consequences of the first, and the nodes' clocks may be further apart than cause and effect.
        troubles = [
            (t, index, lack_of_memory(view, t.failure)) for index, view in enumerate(views) for t in view.troubles
        ]
        first, index, lack = min(troubles, key=lambda found: (not found[2], found[0].time))
        raise EngineFailure(self._explain(index, first.failure, lack, views[index].log_path), oom_killed=bool(lack))

    def answer(self, message: Message) -> None:
        self._get(self._call_all("answer", self.generation, message))

    def deliver(self, knobs: Knobs, timeout_s: float) -> list[WorkerView]:
        """Returns once every rank has applied them, or the time is over."""
        self._get({0: self._workers[0].deliver.remote(self.generation, knobs, timeout_s)}, timeout_s + CALL_TIMEOUT_S)
        return self._observe(timeout_s, knobs.version, CALL_TIMEOUT_S)

    def nudge(self, knobs: Knobs, timeout_s: float) -> None:
        """Have the ranks show that they are alive. Does not wait."""
        self._workers[0].nudge.remote(self.generation, knobs, timeout_s)

    def steps(self) -> tuple[Measurement, ...]:
        return merged(*self._get(self._call_all("steps", self.generation)))

    def renew_hold(self) -> None:
        self._get({0: self._workers[0].renew_hold.remote(self.generation)})

    def logs(self, lines: int, rank: int | None) -> dict[int, list[str]]:
        """By worker: of all of them, or of the one that runs `rank`."""
        indices = range(len(self._workers)) if rank is None else [self._worker_of(rank)]
        calls = {index: self._workers[index].logs.remote(lines, rank) for index in indices}
        return dict(zip(calls, self._get(calls), strict=True))

    def last_output(self, index: int) -> str:
        lines = self._get({index: self._workers[index].logs.remote(ERROR_LOG_LINES)})[0]
        return "\n".join(["The engine's last output:", *(f"  {line}" for line in lines)])

    def describe(self, index: int) -> str:
        ranks = self._layout.ranks_of(index)
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        return f"{who} on {self.addresses[index]}"

    def _observe(self, wait_s: float, knobs_version: int | None, timeout_s: float) -> list[WorkerView]:
        return self._get(self._call_all("observe", self.generation, wait_s, knobs_version), wait_s + timeout_s)

    def _explain(self, index: int, failure: Failure, lack: str, log_path: str) -> str:
        who = self.describe(index) if failure.rank is None else f"rank {failure.rank} on {self.addresses[index]}"
        cause = ", ".join(filter(None, (failure.cause, lack)))
        detail = failure.detail.rstrip() or self.last_output(index)
        return f"{who}: {cause}\n{detail}\nThe whole log is in {log_path} on that node."

    def _worker_of(self, rank: int) -> int:
        return rank // (self._layout.tp // self._layout.nodes)

    def _call_all(self, method: str, *arguments: object) -> dict[int, Any]:
        return self._call_each(method, [arguments] * len(self._workers))

    def _call_each(self, method: str, arguments: Sequence[tuple[object, ...]]) -> dict[int, Any]:
        return {index: getattr(self._workers[index], method).remote(*own) for index, own in enumerate(arguments)}

    def _get(self, calls: dict[int, Any], timeout_s: float = CALL_TIMEOUT_S) -> list[Any]:
        deadline, results = time.monotonic() + timeout_s, []
        for index, call in calls.items():
            try:
                # Never less than a moment: the controller may itself have been suspended past the deadline.
                results.append(ray.get(call, timeout=max(1, deadline - time.monotonic())))
            except GetTimeoutError:
                raise Lost(f"the worker of {self.describe(index)} did not answer in {timeout_s:.0f} s") from None
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, LaunchError):
                    raise EngineFailure(f"{self.describe(index)}: {error.cause}") from None
                raise Lost(f"the worker of {self.describe(index)} is lost\n{error}") from None
        return results


def lack_of_memory(view: WorkerView, failure: Failure) -> str:
    """What shows that a process which left no error of its own was ended for memory. Empty if nothing does."""
    if failure.detail:
        return ""
    if view.oom_kills > 0:
        return "as the kernel killed a process there for lack of memory"
    return "" if view.starved_bytes is None else f"while its host had {show_bytes(view.starved_bytes)} available"
