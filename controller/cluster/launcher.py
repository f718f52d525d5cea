"""From a config to what the cluster and each worker are asked for."""

import contextlib
import dataclasses
from collections.abc import Callable

from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.cluster import (
    disk_prefixes,
    kept_cache,
    kept_weights,
    node_checks,
    placement,
    prefix_fingerprint,
)
from tidegate.controller.cluster.group import Group
from tidegate.controller.cluster.nodes import cluster_nodes
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.cluster.seating import GPUS_VARIABLE, Seating, Wish
from tidegate.controller.config import entries
from tidegate.controller.config.models import Download
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.config.schema import Placement
from tidegate.controller.errors import Refusal
from tidegate.controller.state.checkpoint import History, Seat
from tidegate.controller.state.events import EventLog
from tidegate.workers.engines import ENGINES
from tidegate.workers.gateway.directions import EngineKeys
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.runtimes.run_line import named_gpus
from tidegate.workers.spec import Address, LaunchSpec


class Launcher:
    def __init__(
        self, resolved: ResolvedConfig, model: str, seating: Seating | None = None, download: Download | None = None
    ) -> None:
        """An entry of `models` runs where the `seating` puts it, and is downloaded at its first preflight."""
        self._download = download
        self._resolved = resolved
        self._model = model
        self._seating = seating
        # The last preflight has found these.
        self.weights_bytes: int | None = None  # on each rank
        self.has_unified_memory = False
        self.knows_its_files = True  # so that it can tell later whether they have changed
        self._config = config = resolved.config
        self._placements = config.placement or [Placement()] * config.parallel.nodes

    def choose_device(self) -> str:
        device = self._config.device or placement.choose_device(cluster_nodes())
        for model in self._resolved.models:
            with entries.naming(model.model_name):
                model.require_legal_on(device)
        self.require_room(device)
        return device

    def require_room(self, device: str) -> None:
        """Refuse a count of replicas that the cluster cannot hold."""
        config = self._config
        placement.require_room(cluster_nodes(), config.layout, device, config.replicas)
        if config.replicas > 1 and device == "cpu" and config.mode != "manage":
            raise Refusal(f"replicas: on a CPU they share memory, which Tidegate cannot divide in {config.mode} mode")

    def bundles(self, device: str, first_address: str | None = None) -> placement.Bundles:
        """Return a bundle for each worker. The first goes to `first_address` if it is free to, and fits there."""
        layout = self._config.layout
        if seat := self.seat(device):
            return placement.on_nodes([{} for _ in seat], [devices.address for devices in seat])
        (first, *others) = [node.address for node in self._placements]
        with contextlib.suppress(Refusal):
            return placement.bundles(cluster_nodes(), layout, device, [first or first_address, *others])
        return placement.bundles(cluster_nodes(), layout, device, [first, *others])

    def seat(self, device: str) -> Seat:
        """Return where an entry of `models` runs. Any other replica has no seat, and Ray places it."""
        return self._seating.take(self._resolved.replica, self.wishes(device)) if self._seating else ()

    def wishes(self, device: str) -> list[Wish]:
        gpus = self._config.layout.ranks_per_node if device == "cuda" else 0
        container = self._config.container
        args = read_args(container.args, self._resolved.folder) if container else None
        wishes = []
        for node in self._placements:
            named_ids = named_gpus(args, self._config.env | node.env)
            address = node.address and placement.address_of(cluster_nodes(), node.address)
            wishes.append(Wish(gpus, address, tuple(named_ids)[:gpus]))
        return wishes

    def preflight(
        self,
        group: Group,
        device: str,
        precautions: Precautions,
        history: History,
        events: EventLog,
        check_stop: Callable[[], None],
    ) -> list[LaunchSpec]:
        """Check that every node is fit for the launch, and return what the workers are to start."""
        if self._download:
            self._model = self._download.result(check_stop)
        specs = self._specs(group, device, precautions)
        unreachable = group.unreachable(specs[0].rendezvous_port)
        facts = group.inspect(specs, check_stop)
        specs = self._with_floor(specs, facts)
        self._require_fit(specs, facts, unreachable)
        self.has_unified_memory = any(node.unified for node in facts)
        self.knows_its_files = not any(map(prefix_fingerprint.doubt, facts))
        self.weights_bytes = facts[0].weights_bytes and facts[0].weights_bytes // specs[0].layout.world_size
        events.add("placement", f"on {device}: {'; '.join(map(group.describe, range(len(specs))))}")
        for spec, node in zip(specs, facts, strict=True):
            for note in node.notes:
                events.add("placement", f"node {spec.node_address}: {note}")
        keeping = kept_weights.decide(self._config.memory.keep_weights, specs, facts, history.weights)
        if keeping.message:
            events.add("weights", keeping.message)
        disk_use = disk_prefixes.decide(specs, facts)
        if disk_use.message:
            events.add("prefixes", disk_use.message)
        cache = kept_cache.decide(self._config.prefix_cache.keep, specs, facts, history)
        if cache.message:
            events.add("prefixes", cache.message)
        return [
            dataclasses.replace(node.fill_in(spec), weights=keeping.weights, disk=disk_use.disk, keep=cache.keep)
            for spec, node in zip(specs, facts, strict=True)
        ]

    def inspect(self, group: Group, device: str) -> None:
        """Run the part of the preflight that can run beside another config's engine, whose memory will be free."""
        specs = self._specs(group, device, Precautions())
        facts = [dataclasses.replace(node, available_bytes=node.total_bytes) for node in group.inspect(specs)]
        self._require_fit(self._with_floor(specs, facts), facts, [{}] * len(specs))

    def client_keys(self, group: Group, device: str) -> EngineKeys:
        """Ask the first worker which keys the engine would take. This needs no download."""
        return group.client_keys(self._specs(group, device, Precautions())[0])

    def endpoint(self, group: Group, engine_listen: Address) -> str:
        """Return the deployment's for the first replica, and the engine's own for any other."""
        if self._resolved.replica:
            return f"http://{engine_listen}"
        scheme = "https" if self._config.gateway.tls else "http"
        return f"{scheme}://{self._config.listen.reachable(group.addresses[0])}"

    def engine_answers(self, reservation: Reservation, listen: Address) -> bool | None:
        return reservation.answers_on_first_node(ENGINES[self._config.engine].ready_url(listen))

    def _with_floor(self, specs: list[LaunchSpec], facts: list[NodeFacts]) -> list[LaunchSpec]:
        """Give all nodes one floor, which for `auto` is the largest that any of them calls for."""
        memory = self._config.memory
        floor_bytes = memory.floor_bytes(max((node.total_bytes for node in facts if node.unified), default=0))
        if problem := memory.floor_problem(floor_bytes):
            raise Refusal(f"memory: on this unified memory, {problem}")
        return [dataclasses.replace(spec, floor_bytes=floor_bytes) for spec in specs]

    def _require_fit(self, specs: list[LaunchSpec], facts: list[NodeFacts], unreachable: list[dict[str, str]]) -> None:
        if problems := node_checks.problems(specs, facts, unreachable, specs[0].floor_bytes):
            raise Refusal(*problems)

    def _specs(self, group: Group, device: str, precautions: Precautions) -> list[LaunchSpec]:
        resolved = self._resolved
        config = self._config
        port = group.free_port()
        replica = resolved.replica
        host = group.addresses[0] if replica else "127.0.0.1"  # the gateway is on the first replica's first node
        listen = Address(host, group.free_port()) if config.gateway.enabled else config.listen
        env = config.env | resolved.hand_tuning.engine_env
        seat = self.seat(device) if device == "cuda" else ()
        return [
            LaunchSpec(
                engine=config.engine,
                model=self._model,
                served_name=resolved.listing.served_name if resolved.listing else config.model,
                device=device,
                layout=config.layout,
                node_rank=node_rank,
                node_addresses=tuple(group.addresses),
                rendezvous_port=port,
                listen=listen,
                python=resolved.python,
                engine_args=tuple(config.engine_args),
                env=env | node.env,
                adapters=resolved.adapters,
                limit_bytes=config.memory.limit,
                levers=config.levers,
                max_chunk_tokens=precautions.max_chunk_tokens or config.launch_chunk_tokens(device),
                context_tokens=config.max_context_tokens,
                boot_timeout_s=config.boot_timeout_s,
                log_path=str(resolved.state_folder / f"engine-{node_rank}.log"),
                folder=str(resolved.folder),
                generation=group.generation,
                max_requests=precautions.max_requests,
                stall_timeout_s=config.stall_timeout_s,
                floor_bytes=config.memory.floor_bytes(),
                fraction=config.memory.fraction,
                needs_key=config.gateway.api_keys_file is not None or replica > 0,
                container=config.container_spec,
                gateway=config.listen if config.gateway.enabled else None,
                drain_s=config.drain_timeout_s,
                checks_answers=config.check_answers,
                disk=resolved.disk_spec,
                replica=replica,
                visible_devices={GPUS_VARIABLE: ",".join(seat[node_rank].ids)} if seat else {},
            )
            for node_rank, node in enumerate(self._placements)
        ]
