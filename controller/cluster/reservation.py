"""A deployment's place on the cluster: its placement group and its worker actors. Both are named and detached."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from tidegate.controller.cluster.calls import gather, is_death
from tidegate.controller.cluster.group import CALL_TIMEOUT_S, QUICK_S, SILENT_S, Group
from tidegate.controller.cluster.placement import Node
from tidegate.controller.errors import Lost, Refusal
from tidegate.controller.state.commands import Commands
from tidegate.workers.gateway.directions import Directions, GatewayView
from tidegate.workers.gateway.link import CLOSE_TIMEOUT_S, close_gateway
from tidegate.workers.node import network
from tidegate.workers.spec import DRAIN_S, Layout
from tidegate.workers.worker import Worker

PLACEMENT_TIMEOUT_S = 30
FIRST_START_TIMEOUT_S = 600  # Ray may have a runtime environment to set up
ANSWER_TIMEOUT_S = 10  # for a worker that is already there
CLAIM_TIMEOUT_S = 8
WORKER_THREADS = 16
DRAIN_KEY = "drain_s"  # what the workers remember for a stop with no controller

Plan = Callable[[str | None], list[dict[str, float]]]  # from the address that the first worker would prefer


def cluster_nodes() -> list[Node]:
    return [Node(n["NodeManagerAddress"], n["NodeManagerHostname"], n["Resources"]) for n in _nodes() if n["Alive"]]


@contextlib.contextmanager
def claim(name: str) -> Iterator[None]:
    """Be the one controller of that name. Ray keeps names unique, and drops this one when its process dies."""
    deadline = time.monotonic() + CLAIM_TIMEOUT_S
    while True:
        try:
            token = ray.util.placement_group([{"memory": 1}], name=f"{name}/controller")
            break
        except RayError as error:
            if _find_placement(f"{name}/controller") is None and time.monotonic() > deadline:
                raise Lost(f"Ray takes no placement group: {error}") from None
            if time.monotonic() > deadline:
                raise Refusal(
                    f"another controller is running {name} on this cluster; stop it, or change `name`"
                ) from None
            time.sleep(0.2)
    yield
    ray.util.remove_placement_group(token)


class Reservation:
    def __init__(self, name: str, placement: PlacementGroup) -> None:
        self._name, self._placement = name, placement
        self._bundles = placement.bundle_specs
        self._workers: dict[int, Any] = {}
        self._directing: Any = None  # a call that is still open
        self._former_first_node: str | None = None  # where the gateway is, between two sets of workers
        self._is_inherited = False

    @classmethod
    def reserve(cls, name: str, bundles: list[dict[str, float]]) -> "Reservation":
        """From here on someone must `remove` it."""
        return cls(name, _new_placement(name, bundles))

    @classmethod
    def find(cls, name: str) -> "Reservation | None":
        if (placement := _find_placement(name)) is None:
            return None
        found = cls(name, placement)
        found._is_inherited = True
        logging.getLogger("ray._private.function_manager").disabled = True  # it logs a class that it cannot load
        for index in range(placement.bundle_count):
            with contextlib.suppress(ValueError):
                found._workers[index] = ray.get_actor(found._actor_name(index))
        return found

    def has_nodes_of(self, plan: Plan) -> bool:
        """Whether such workers are likely to run where these do."""
        options = (plan(None), plan(self._first_address()))
        return any([own.keys() for own in bundles] == [own.keys() for own in self._bundles] for bundles in options)

    def fit(self, plan: Plan) -> None:
        """If the workers must be replaced, the first stays on the gateway's node, where it can."""
        if plan(None) != self._bundles:
            self._resize(plan(self._first_address()))

    def ensure_workers(self, commands: Commands, say: Callable[[str], None], patient: bool, plan: Plan) -> None:
        """Have a worker that answers in every bundle. A patient call waits for lost nodes as long as it takes, and asks
        `plan` meanwhile: a node that is placed by its name may come back under another address."""
        answers = self._ask_all("free_port", timeout_s=ANSWER_TIMEOUT_S)
        for index in [index for index in self._workers if not isinstance(answers.get(index), int)]:
            ray.kill(self._workers.pop(index))
        started = time.monotonic()
        while (state := self._table()["state"]) != "CREATED":
            if state == "REMOVED":  # by `tidegate stop --name`
                commands.stop.set()
            commands.check_config()
            if patient and time.monotonic() - started > SILENT_S:
                say("waiting for a node to come back, or for another with room")
                with contextlib.suppress(Refusal):
                    if time.monotonic() - started > PLACEMENT_TIMEOUT_S:
                        self._resize(plan(None))
            elif not patient and time.monotonic() - started > PLACEMENT_TIMEOUT_S:
                free = {key: amount for key, amount in ray.available_resources().items() if key in ("CPU", "GPU")}
                raise Refusal(f"the cluster is busy: this needs {self._bundles}, and {free} is free")
            time.sleep(0.5 if patient else 0.05)
        new = {index: self._start_worker(index) for index in range(len(self._bundles)) if index not in self._workers}
        self._workers = dict(sorted((self._workers | new).items()))
        for index, call in {index: worker.free_port.remote() for index, worker in new.items()}.items():
            while not ray.wait([call], timeout=1)[0]:
                commands.check_stop()
                if patient and time.monotonic() - started > ANSWER_TIMEOUT_S:
                    say(f"waiting for worker {index} to start")
                elif time.monotonic() - started > FIRST_START_TIMEOUT_S:
                    raise Lost(f"worker {index} did not start in {FIRST_START_TIMEOUT_S} s")
            try:
                ray.get(call)
            except RayError as error:
                raise Lost(f"worker {index} did not start: {error}") from None
        former, self._former_first_node = self._former_first_node, None
        if former not in (None, self._first_node()):
            self._run_on(former, CLOSE_TIMEOUT_S, close_gateway, self._name)

    def group(self, layout: Layout, generation: int) -> Group:
        hosts, addresses = self._table()["bundles_to_node_id"], {n["NodeID"]: n["NodeManagerAddress"] for n in _nodes()}
        if lost := [i for i in range(layout.nodes) if i not in self._workers or hosts.get(i) not in addresses]:
            raise Lost(f"worker {lost[0]} is lost")
        return Group(
            list(self._workers.values()), [addresses[hosts[i]] for i in range(layout.nodes)], layout, generation
        )

    def remember(self, key: str, version: int, memo: object) -> None:
        """Does not wait."""
        for worker in list(self._workers.values()):
            worker.remember.remote(key, version, memo)

    def remember_in_first(self, key: str, version: int, memo: object) -> None:
        if gather({0: self._workers[0].remember.remote(key, version, memo)}, CALL_TIMEOUT_S) != {0: None}:
            raise Lost("the first worker did not take the record of the boot")

    def recall(self, key: str, workers: int | None = None) -> tuple[list[tuple[int, Any]], bool]:
        """What the workers have, with its version, and whether any that may still live has not answered."""
        # By keyword: Ray takes nothing else for another release's worker, whose class it cannot load.
        calls = {index: worker.recall.remote(key=key) for index, worker in list(self._workers.items())[:workers]}
        answers = gather(calls, ANSWER_TIMEOUT_S).values()
        certain = [answer for answer in answers if is_death(answer) or not isinstance(answer, RayError)]
        return [answer for answer in certain if isinstance(answer, tuple)], len(certain) < len(calls)

    def answers_on_first_node(self, url: str) -> bool | None:
        """Asked from a process of its own there. None if that gives no result."""
        answer = self._run_on(self._first_node(), 2 * ANSWER_TIMEOUT_S, network.answers, url, ANSWER_TIMEOUT_S, True)
        return answer if isinstance(answer, bool) else None

    def direct_gateway(self, directions: Directions) -> GatewayView | None:
        """None if the first worker does not answer. It gets no new call while its last one is open."""
        if (self._directing and not gather({0: self._directing}, 0)) or (worker := self._workers.get(0)) is None:
            return None
        self._directing = worker.direct_gateway.remote(directions)
        if (view := gather({0: self._directing}, 3 * QUICK_S).get(0)) is not None:
            self._directing = None
        return view if isinstance(view, GatewayView) else None

    def drain(self, hurry: Callable[[], bool], timeout_s: float | None = None, for_good: bool = True) -> None:
        """With no `timeout_s`, for as long as the last controller would have."""
        if timeout_s is None:
            timeout_s = max(self.recall(DRAIN_KEY, workers=1)[0], default=(0, DRAIN_S))[1]
        deadline, pause = time.monotonic() + timeout_s, {} if for_good else {"for_good": False}
        with contextlib.suppress(RayError, KeyError):
            while time.monotonic() < deadline and not hurry():
                if ray.get(self._workers[0].drain.remote(**pause), timeout=ANSWER_TIMEOUT_S):
                    return

    def stop_engines(self) -> None:
        """Does not wait. The weight daemons stay."""
        for worker in self._workers.values():
            worker.end_engine.remote()

    def remove(self) -> None:
        """Does not fail: an engine whose worker is already gone has died with it."""
        stopped = self._ask_all("stop", timeout_s=CALL_TIMEOUT_S)
        if self._former_first_node or not isinstance(stopped.get(0), bool):
            known = {self._former_first_node, self._first_node()} - {None, ""}
            for node in known or [own["NodeID"] for own in _nodes() if own["Alive"] and self._is_inherited]:
                self._run_on(node, CLOSE_TIMEOUT_S + ANSWER_TIMEOUT_S, close_gateway, self._name)
        elif close := getattr(self._workers[0], "close_gateway", None):  # an older release's worker has none
            gather({0: close.remote(name=self._name)}, CALL_TIMEOUT_S)
        self._give_up()

    def _resize(self, bundles: list[dict[str, float]]) -> None:
        if bundles != self._bundles:
            self._former_first_node = self._former_first_node or self._first_node()
            self._ask_all("stop", timeout_s=CALL_TIMEOUT_S)
            self._give_up()
            self._placement, self._bundles = _new_placement(self._name, bundles), bundles

    def _first_address(self) -> str | None:
        first = self._former_first_node or self._first_node()
        return next((node["NodeManagerAddress"] for node in _nodes() if node["NodeID"] == first), None)

    def _give_up(self) -> None:
        workers, self._workers = self._workers, {}
        for worker in workers.values():
            ray.kill(worker)
        ray.util.remove_placement_group(self._placement)

    def _first_node(self) -> str | None:
        return cast(str | None, self._table()["bundles_to_node_id"].get(0))

    def _run_on(self, node: str | None, timeout_s: float, work: Callable[..., object], *arguments: object) -> object:
        """With no worker in between."""
        if not node:
            return None
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        task = cast(Any, ray.remote(work)).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        if not (answers := gather({0: (call := task.remote(*arguments))}, timeout_s)):
            ray.cancel(call, force=True)
        return answers.get(0)

    def _start_worker(self, index: int) -> Any:
        bundle, actor = self._bundles[index], cast(Any, ray.remote(Worker))
        try:
            return actor.options(
                name=self._actor_name(index),
                lifetime="detached",
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                max_concurrency=WORKER_THREADS,
                enable_task_events=False,  # or the head's Ray grows for hours, after the cache has been sized
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, index),
            ).remote()
        except ValueError as error:  # the last one has not given the name up yet
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(self._actor_name(index)))
            raise Lost(f"worker {index} did not start: {error}") from None

    def _ask_all(self, method: str, *arguments: object, timeout_s: float) -> dict[int, Any]:
        calls = {index: getattr(worker, method).remote(*arguments) for index, worker in self._workers.items()}
        return gather(calls, timeout_s)

    def _table(self) -> dict[str, Any]:
        return cast(dict[str, Any], ray.util.placement_group_table(self._placement))

    def _actor_name(self, index: int) -> str:
        return f"{self._name}/worker-{index}"


def _nodes() -> list[dict[str, Any]]:
    return cast(list[dict[str, Any]], ray.nodes())  # type: ignore[no-untyped-call]


def _new_placement(name: str, bundles: list[dict[str, float]]) -> PlacementGroup:
    return cast(PlacementGroup, ray.util.placement_group(bundles, "SPREAD", name=name, lifetime="detached"))


def _find_placement(name: str) -> PlacementGroup | None:
    try:
        return cast(PlacementGroup, ray.util.get_placement_group(name))
    except ValueError:
        return None
