"""A replica's place on the cluster: the agents on its nodes, and the actors through which they are reached."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import ray
from ray.exceptions import RayError

from tidegate.controller.cluster import agents, nodes, placement
from tidegate.controller.cluster.actors import Actors, find_placement, placed_replicas
from tidegate.controller.cluster.calls import gather, gist, is_cut_off
from tidegate.controller.cluster.group import CALL_TIMEOUT_S, QUICK_S, SILENT_S, Group
from tidegate.controller.cluster.placement import Bundles
from tidegate.controller.errors import Lost, Refusal
from tidegate.controller.state.checkpoint import Devices, Placed
from tidegate.controller.state.commands import Commands
from tidegate.workers.agent import detached
from tidegate.workers.gateway.directions import Directions, GatewayView
from tidegate.workers.node import network
from tidegate.workers.spec import DRAIN_KEY, DRAIN_S, AgentHandle, Layout, memo_key

PLACEMENT_TIMEOUT_S = 30
FIRST_START_TIMEOUT_S = 600  # Ray may have a runtime environment to set up
ANSWER_TIMEOUT_S = 10  # for an actor that is already there
CLAIM_TIMEOUT_S = 8

Plan = Callable[[str | None], Bundles]  # from the address that the first worker would prefer


@contextlib.contextmanager
def claim(name: str) -> Iterator[None]:
    """Be the one controller of that name. Ray keeps names unique, and drops this one when its process dies."""
    deadline = time.monotonic() + CLAIM_TIMEOUT_S
    while True:
        try:
            token = ray.util.placement_group([{"memory": 1}], name=f"{name}/controller")
            break
        except RayError as error:
            if find_placement(f"{name}/controller") is None and time.monotonic() > deadline:
                raise Lost(f"Ray takes no placement group: {error}") from None
            if time.monotonic() > deadline:
                raise Refusal(
                    f"another controller is running {name} on this cluster; stop it, or change `name`"
                ) from None
            time.sleep(0.2)
    yield
    ray.util.remove_placement_group(token)


class Reservation:
    def __init__(self, name: str, may_have_agents: bool = True, replica: int = 0) -> None:
        """Start with what Ray has of that name, which may be nothing. Refuses the workers of an older release."""
        self._key = detached.key_of(name, str(ray.get_runtime_context().gcs_address))
        self._may_have_agents = may_have_agents
        self._name = name
        self._replica = replica
        self._actors = Actors(name, self._key, replica)
        self._strays = agents.Strays(self._key, replica)
        self._agents: tuple[AgentHandle, ...] = ()  # by worker
        self._directing: Any = None  # a call that is still open
        self._reconnect_at = 0.0
        if not all(hasattr(handle, "call_node") for handle in self._actors.handles.values()):
            raise Refusal(
                f"{name} is running on this cluster under an older release, and is left as it is; to upgrade, end it "
                f"with that release's `tidegate stop --name {name}`, and serve again"
            )

    @property
    def placed(self) -> Placed:
        return Placed(self._actors.bundles, self._agents, self._strays.agents)

    def reserve(self, bundles: Bundles) -> None:
        """Place the bundles. From here on someone must call `remove`."""
        self._actors.place(bundles)

    def resume(self, placed: Placed) -> None:
        """Go on from a checkpoint. If Ray has started anew since, the agents' nodes are reserved again."""
        self._agents = placed.agents
        self._strays.update(placed.strays, in_use=placed.agents)
        if not self._actors.is_placed:
            self._actors.place(placement.on_nodes(placed.bundles, self._addresses))

    def has_nodes_of(self, plan: Plan) -> bool:
        """Return whether such workers are likely to run where these do."""
        resources = [bundle.keys() for bundle in self._actors.bundles]
        options = (plan(None), plan(self._first_address), placement.on_nodes(plan(None), self._addresses))
        return any([bundle.keys() for bundle in bundles] == resources for bundles in options)

    def fit(self, plan: Plan) -> None:
        """Place the workers anew if the plan needs that. The first stays on the gateway's node, where it can."""
        if self._actors.bundles not in (plan(None), placement.on_nodes(plan(None), self._addresses)):
            self._place_anew(plan(self._first_address))

    def ensure_workers(self, commands: Commands, say: Callable[[str], None], patient: bool, plan: Plan) -> None:
        """Have an actor and an agent for every worker.

        A patient call waits for lost nodes as long as it takes, and asks `plan` meanwhile: a node that is placed by
        its name may come back under another address.
        """
        if self._replica and not self._actors.is_placed:  # the first is placed before its supervisor starts
            self.reserve(plan(None))
        self._await_nodes(commands, say, patient, plan)
        actors = self._actors
        indices = range(len(self._actors.bundles))
        pings = {index: actors.handles[index].ping.remote() for index in indices if index in actors.handles}
        answers = gather(pings, ANSWER_TIMEOUT_S)
        actors.start(index for index in indices if answers.get(index) is not True)
        addresses = actors.addresses()
        started = time.monotonic()
        calls = {index: actors.handles[index].ensure_agent.remote(addresses[index]) for index in indices}
        for index, call in calls.items():
            while not ray.wait([call], timeout=1)[0]:
                commands.check_stop()
                if patient and time.monotonic() - started > ANSWER_TIMEOUT_S:
                    say(f"waiting for worker {index} to start")
                elif time.monotonic() - started > FIRST_START_TIMEOUT_S:
                    raise Lost(f"worker {index} did not start in {FIRST_START_TIMEOUT_S} s")
        former = self._agents
        self._agents = tuple(_started(calls))
        self._strays.update(former, in_use=self._agents)
        self._strays.dismiss()
        _started(
            {index: self._call_node(index, "assign", self._sharing_with(index), self._replica) for index in indices}
        )

    def reconnect(self, cut_off: Collection[int]) -> None:
        """Give new actors to the workers that are cut off from their agents, as soon as Ray has all their nodes.

        Raise if such a worker's agent has ended too.
        """
        if time.monotonic() < self._reconnect_at:
            return
        reachable = set(nodes.addresses_by_id().values())
        addresses = self._actors.addresses()
        for index, agent in enumerate(self._agents):
            if (index in cut_off or agent.beacon.host not in reachable) and not agents.lives(agent):
                raise Lost(f"worker {index} is lost: its agent on {agent.beacon.host} has ended, or is out of reach")
        if addresses == self._addresses:
            self._actors.start(cut_off)
        elif reachable >= set(self._addresses) and None not in addresses:  # Ray has moved a bundle to a spare node
            self._actors.place(placement.on_nodes(self._actors.bundles, self._addresses))
        self._reconnect_at = time.monotonic() + QUICK_S

    def has_lost_workers(self) -> bool:
        """Tell whether an actor or an agent is known to be gone. One that is only silent is not."""
        handles = dict(self._actors.handles)
        outcomes = gather({index: actor.call.remote("free_port") for index, actor in handles.items()}, QUICK_S)
        has_error = any(isinstance(outcome, RayError) for outcome in outcomes.values())
        return has_error or len(handles) < len(self._actors.bundles)

    def devices(self) -> list[Devices]:
        """Return what Ray has given each worker."""
        answers = _started({index: actor.gpu_ids.remote() for index, actor in sorted(self._actors.handles.items())})
        return [Devices(address, ids) for address, ids in zip(self._addresses, answers, strict=True)]

    def dismiss_strays(self) -> None:
        self._strays.dismiss()

    def add_strays(self, left: Collection[AgentHandle]) -> None:
        self._strays.update(left, in_use=self._agents)

    def take_strays(self) -> tuple[AgentHandle, ...]:
        """After `remove`, leave the agents that it could not reach to the caller."""
        left, self._strays = self._strays.agents, self.strays_of(self._replica)
        return left

    def strays_of(self, replica: int) -> agents.Strays:
        """Return an empty set of strays for any replica of this deployment."""
        return agents.Strays(self._key, replica)

    def group(self, layout: Layout, generation: int) -> Group:
        if len(self._agents) != layout.nodes:
            raise Lost("the workers are not placed for this layout")
        return Group(self._actors.handles, self._addresses, layout, generation, self.reconnect)

    def remember(self, key: str, version: int, memo: object) -> None:
        """Have every agent keep the memo, without waiting."""
        for index in list(self._actors.handles):
            self._call_node(index, "remember", memo_key(self._replica, key), version, memo)

    def remember_in_first(self, key: str, version: int, memo: object) -> None:
        key = memo_key(self._replica, key)
        if gather({0: self._call_node(0, "remember", key, version, memo)}, CALL_TIMEOUT_S) != {0: None}:
            raise Lost("the first worker did not take the record of the boot")

    def recall(self, key: str) -> tuple[list[tuple[int, Any]], bool]:
        """Return what the agents have, with its version, and whether any that may still live has not answered."""
        key = memo_key(self._replica, key)
        calls = {index: self._call_node(index, "recall", key) for index in list(self._actors.handles)}
        answers = gather(calls, ANSWER_TIMEOUT_S).values()
        memos = [answer for answer in answers if isinstance(answer, tuple)]
        certain = [answer for answer in answers if is_cut_off(answer) or not isinstance(answer, RayError)]
        is_silent = len(certain) < len(calls)
        if not (memos or is_silent) and self._may_have_agents:
            memos = agents.ask_every_node(self._key, CALL_TIMEOUT_S, "recall", key)
        return memos, is_silent

    def answers_on_first_node(self, url: str) -> bool | None:
        """Ask from a process of its own there. Return None if that gives no result."""
        if (node_id := nodes.id_at(self._addresses[0])) is None:
            return None
        call = nodes.start_on(node_id, network.answers, url, ANSWER_TIMEOUT_S, True)
        if not (answers := gather({0: call}, 2 * ANSWER_TIMEOUT_S)):
            ray.cancel(call, force=True)
        return answers[0] if isinstance(answers.get(0), bool) else None

    def direct_gateway(self, directions: Directions) -> GatewayView | None:
        """Return None if the first worker does not answer. It gets no new call while its last one is open."""
        if 0 not in self._actors.handles or (self._directing and not gather({0: self._directing}, 0)):
            return None
        self._directing = self._actors.handles[0].call.remote("direct_gateway", directions)
        if (view := gather({0: self._directing}, 3 * QUICK_S).get(0)) is not None:
            self._directing = None
        return view if isinstance(view, GatewayView) else None

    def drain(self, is_over: Callable[[], bool]) -> None:
        with contextlib.suppress(RayError, KeyError):
            while not is_over():
                if ray.get(self._actors.handles[0].call.remote("drain"), timeout=ANSWER_TIMEOUT_S):
                    return

    def stop_engines(self) -> None:
        """End the engines without waiting."""
        for handle in list(self._actors.handles.values()):
            handle.call.remote("end_engine")

    def remove(self) -> None:
        """End all that Ray can reach. This does not fail."""
        calls = {index: self._call_node(index, "release", self._replica) for index in list(self._actors.handles)}
        outcomes = gather(calls, CALL_TIMEOUT_S)
        unsure = [agent for index, agent in enumerate(self._agents) if outcomes.get(index) is not True]
        self._strays.update(unsure, in_use=())
        self._strays.dismiss(CALL_TIMEOUT_S)
        self._actors.remove()

    def dismiss_unknown_agents(self) -> None:
        """End those that no checkpoint names, as on a node that joined only after a job had started afresh."""
        agents.ask_every_node(self._key, ANSWER_TIMEOUT_S, "dismiss")

    def survivors(self) -> list[AgentHandle]:
        """Return the agents that `remove` could not reach."""
        return [agent for agent in self._strays.agents if agents.lives(agent)]

    def take_down(self) -> bool:
        """Stop a deployment that has no controller. Return whether there was one."""
        memos, _ = self.recall(DRAIN_KEY)
        _, drain_s = max(memos, default=(0, DRAIN_S))
        agents.ask_every_node(self._key, drain_s + CALL_TIMEOUT_S, "finish_requests")
        was_there = bool(agents.ask_every_node(self._key, CALL_TIMEOUT_S, "dismiss") or self._actors.is_placed)
        for replica in placed_replicas(self._name):
            Actors(self._name, self._key, replica).remove()
        self._actors.remove()
        return was_there

    @property
    def _addresses(self) -> list[str]:
        return [agent.beacon.host for agent in self._agents]

    @property
    def _first_address(self) -> str | None:
        return next(iter(self._addresses), None)

    def _sharing_with(self, index: int) -> list[int]:
        """Return the workers that have the same agent as this one."""
        return [other for other, agent in enumerate(self._agents) if agent.id == self._agents[index].id]

    def _await_nodes(self, commands: Commands, say: Callable[[str], None], patient: bool, plan: Plan) -> None:
        started = time.monotonic()
        while (state := self._actors.state()) != "CREATED" or None in self._actors.addresses():
            if state == "REMOVED":  # by `tidegate stop --name`
                commands.stop.set()
            commands.check_config()
            waited_s = time.monotonic() - started
            if patient and waited_s > SILENT_S:
                say("waiting for a node to come back, or for another with room")
                with contextlib.suppress(Refusal):
                    if waited_s > PLACEMENT_TIMEOUT_S:
                        self._place_anew(plan(None))
            elif not patient and waited_s > PLACEMENT_TIMEOUT_S:
                free = {key: amount for key, amount in ray.available_resources().items() if key in ("CPU", "GPU")}
                raise Refusal(f"the cluster is busy: this needs {self._actors.bundles}, and {free} is free")
            time.sleep(0.5 if patient else 0.05)

    def _place_anew(self, bundles: Bundles) -> None:
        if bundles != self._actors.bundles:
            self._actors.place(bundles)

    def _call_node(self, index: int, method: str, *arguments: object) -> Any:
        return self._actors.handles[index].call_node.remote(method, *arguments)


def _started(calls: dict[int, Any]) -> list[Any]:
    """Return the results of calls that bring workers up."""
    outcomes = gather(calls, CALL_TIMEOUT_S)
    for index in calls:
        if index not in outcomes:
            raise Lost(f"worker {index} did not start in {CALL_TIMEOUT_S} s")
        if isinstance(outcomes[index], RayError):
            raise Lost(f"worker {index} did not start: {gist(outcomes[index])}")
    return list(outcomes.values())
