"""The worker actors of one deployment, in their placement group. Both are named and detached."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidegate.adapters.messages import Failure, Knobs, Message
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.placement import Node
from tidegate.workers.spec import DRAIN_S, LaunchError, LaunchSpec, Layout, WorkerView
from tidegate.workers.worker import Worker

PLACEMENT_TIMEOUT_S = 30
START_TIMEOUT_S = 180
CALL_TIMEOUT_S = 45
WORKER_THREADS = 16
ERROR_LOG_LINES = 30


def cluster_nodes() -> list[Node]:
    listed: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return [Node(n["NodeManagerAddress"], n["NodeManagerHostname"], n["Resources"]) for n in listed if n["Alive"]]


class Group:
    def __init__(self, placement: PlacementGroup, layout: Layout) -> None:
        self._placement = placement
        self._layout = layout
        self._workers: list[Any] = []
        self._log_paths: list[str] = []
        self.addresses: list[str] = []

    @classmethod
    def reserve(cls, name: str, bundles: list[dict[str, float]], layout: Layout) -> "Group":
        """From here on the caller must `dissolve` it."""
        if _find_placement(name) is not None:
            raise Refusal(
                f"a deployment named {name} is already on this cluster; end it with `tidegate stop --name {name}`"
            )
        return cls(ray.util.placement_group(bundles, "SPREAD", name=name, lifetime="detached"), layout)

    @classmethod
    def find(cls, name: str) -> "Group":
        if (placement := _find_placement(name)) is None:
            raise Refusal(f"there is no deployment named {name} on this cluster")
        group = cls(placement, Layout(placement.bundle_count, nodes=placement.bundle_count))
        for index in range(placement.bundle_count):
            with contextlib.suppress(ValueError):
                group._workers.append(ray.get_actor(_actor_name(name, index)))
        return group

    def populate(self, name: str, check_stop: Callable[[], None]) -> None:
        deadline = time.monotonic() + PLACEMENT_TIMEOUT_S
        while not self._placement.wait(1):
            check_stop()
            if time.monotonic() > deadline:
                free = {key: amount for key, amount in ray.available_resources().items() if key in ("CPU", "GPU")}
                raise Refusal(f"the cluster is busy: this needs {self._placement.bundle_specs}, and {free} is free")
        hosts = ray.util.placement_group_table(self._placement)["bundles_to_node_id"]
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}  # type: ignore[no-untyped-call]
        self.addresses = [addresses[hosts[index]] for index in range(self._layout.nodes)]
        actor: Any = ray.remote(Worker)
        for index, bundle in enumerate(self._placement.bundle_specs):
            self._workers.append(
                actor.options(
                    name=_actor_name(name, index),
                    lifetime="detached",
                    num_cpus=bundle.get("CPU", 0),
                    num_gpus=bundle.get("GPU", 0),
                    max_concurrency=WORKER_THREADS,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, index),
                ).remote()
            )

    def node_of(self, rank: int) -> str:
        return self.addresses[self._worker_of(rank)] if self.addresses else ""

    def free_port(self) -> int:
        return int(self._get({0: self._workers[0].free_port.remote()}, START_TIMEOUT_S)[0])

    def start(self, specs: Sequence[LaunchSpec]) -> None:
        self._log_paths = [spec.log_path for spec in specs]
        self._get({spec.node_rank: self._workers[spec.node_rank].start.remote(spec) for spec in specs}, START_TIMEOUT_S)

    def observe(self, wait_s: float = 0, knobs_version: int | None = None) -> list[WorkerView]:
        return self._get(self._call_all("observe", wait_s, knobs_version), wait_s + CALL_TIMEOUT_S)

    def answer(self, message: Message) -> None:
        self._get(self._call_all("answer", message))

    def deliver(self, knobs: Knobs, timeout_s: float) -> list[WorkerView]:
        """Returns once every rank has applied them, or the time is over."""
        self._get({0: self._workers[0].deliver.remote(knobs, timeout_s)}, timeout_s + CALL_TIMEOUT_S)
        return self.observe(timeout_s, knobs.version)

    def renew_hold(self) -> None:
        self._get({0: self._workers[0].renew_hold.remote()})

    def logs(self, lines: int, rank: int | None) -> dict[int, list[str]]:
        """By worker: of all of them, or of the one that runs `rank`."""
        calls = self._call_all("logs", lines) if rank is None else {}
        if rank is not None and (index := self._worker_of(rank)) < len(self._workers):
            calls = {index: self._workers[index].logs.remote(lines, rank)}
        return dict(zip(calls, self._get(calls), strict=True))

    def raise_on_trouble(self, views: Sequence[WorkerView]) -> None:
        if not any(view.troubles for view in views):
            return
        time.sleep(0.5)  # for the last words to arrive
        troubles = [(t.time, index, t.failure) for index, view in enumerate(self.observe()) for t in view.troubles]
        _, index, first = min(troubles, key=lambda trouble: trouble[0])  # the others are its consequences
        raise EngineFailure(self._explain(index, first))

    def last_output(self, index: int) -> str:
        lines = self._get({index: self._workers[index].logs.remote(ERROR_LOG_LINES)})[0]
        return "\n".join(["The engine's last output:", *(f"  {line}" for line in lines)])

    def describe(self, index: int) -> str:
        ranks = self._layout.ranks_of(index)
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        return f"{who} on {self.addresses[index]}" if self.addresses else who

    def drain(self, hurry: Callable[[], bool]) -> None:
        deadline = time.monotonic() + DRAIN_S
        with contextlib.suppress(EngineFailure, IndexError):
            while time.monotonic() < deadline and not hurry():
                if self._get({0: self._workers[0].drain.remote()})[0]:
                    return

    def dissolve(self) -> None:
        """Does not fail: an engine whose worker is already gone has died with it."""
        if calls := list(self._call_all("stop").values()):
            ray.wait(calls, num_returns=len(calls), timeout=CALL_TIMEOUT_S)
        for worker in self._workers:
            ray.kill(worker)
        ray.util.remove_placement_group(self._placement)

    def _explain(self, index: int, failure: Failure) -> str:
        who = self.describe(index) if failure.rank is None else f"rank {failure.rank} on {self.addresses[index]}"
        detail = failure.detail.rstrip() or self.last_output(index)
        return f"{who}: {failure.cause}\n{detail}\nThe whole log is in {self._log_paths[index]} on that node."

    def _worker_of(self, rank: int) -> int:
        return rank // (self._layout.tp // self._layout.nodes)

    def _call_all(self, method: str, *arguments: object) -> dict[int, Any]:
        return {index: getattr(worker, method).remote(*arguments) for index, worker in enumerate(self._workers)}

    def _get(self, calls: dict[int, Any], timeout_s: float = CALL_TIMEOUT_S) -> list[Any]:
        deadline, results = time.monotonic() + timeout_s, []
        for index, call in calls.items():
            try:
                results.append(ray.get(call, timeout=max(0.01, deadline - time.monotonic())))
            except GetTimeoutError:
                raise EngineFailure(
                    f"the worker of {self.describe(index)} did not answer in {timeout_s:.0f} s"
                ) from None
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, LaunchError):
                    raise EngineFailure(f"{self.describe(index)}: {error.cause}") from None
                raise EngineFailure(f"the worker of {self.describe(index)} is lost: {error}") from None
        return results


def _find_placement(name: str) -> PlacementGroup | None:
    try:
        return cast(PlacementGroup, ray.util.get_placement_group(name))
    except ValueError:
        return None


def _actor_name(deployment: str, index: int) -> str:
    return f"{deployment}/worker-{index}"
