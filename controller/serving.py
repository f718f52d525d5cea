"""The life of a deployment: listen, place, boot, watch, and take everything down again."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, start_http_server

from tidegate.controller import cluster, metrics, models, placement, sources
from tidegate.controller.admin.server import admin_server
from tidegate.controller.config import Placement
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import TidegateError
from tidegate.controller.events import EventLog
from tidegate.controller.layout import judge_layout
from tidegate.controller.preflight import Blueprint
from tidegate.workers.engines import ENGINES
from tidegate.workers.spec import Address, LaunchSpec

if TYPE_CHECKING:
    from tidegate.controller.group import Group
    from tidegate.controller.steering import Steering

WATCH_EVERY_S = 0.25
TUNE_EVERY_S = 0.5


class _Stopped(Exception):
    pass


class Server:
    def __init__(self, blueprint: Blueprint, events: EventLog, on_ready: Callable[[Deployment], None]) -> None:
        self._blueprint = blueprint
        self._config = blueprint.config
        self._deployment = Deployment(blueprint.config, events)
        self._registry = metrics.make_registry(self._deployment)
        self._on_ready = on_ready
        self._signals = 0

    def run(self) -> None:
        """Returns after a requested stop, and raises after a failure. Either way nothing is left running."""
        deployment, config = self._deployment, self._config
        model = self._fetch_model()
        self._catch_signals()
        with admin_server(deployment), _metrics_server(self._registry, config.metrics.listen):
            try:
                deployment.enter("starting", "starting Ray" if cluster.is_embedded() else "connecting to Ray")
                with cluster.session(config.parallel.nodes) as engine_env, contextlib.suppress(_Stopped):
                    self._catch_signals()  # Ray has put in its own
                    self._serve(model, engine_env)
            finally:
                deployment.stopped.set()

    def _fetch_model(self) -> str:
        model = self._blueprint.model
        if not cluster.is_embedded():  # each node's engine downloads for itself
            return model.source
        self._deployment.enter("starting", f"getting {self._config.model}")
        return models.fetch(model, self._config.engine_args, self._config.env.get("HF_TOKEN"))

    def _serve(self, model: str, engine_env: dict[str, str]) -> None:
        # Ray reads its settings when it is imported, and `cluster` makes them first.
        from tidegate.controller.boot import Boot
        from tidegate.controller.group import Group, cluster_nodes

        deployment, config = self._deployment, self._config
        nodes = cluster_nodes()
        device = config.device or placement.choose_device(nodes)
        judge_layout(ENGINES[config.engine], self._blueprint.model.shape, config.layout, device).require_legal()
        bundles = placement.bundles(nodes, config.layout, device, [node.address for node in self._placements()])
        group = deployment.group = Group.reserve(config.deployment_name, bundles, config.layout)
        try:
            group.populate(config.deployment_name, self._check_stop)
            deployment.events.add("placement", f"on {device}: {'; '.join(map(group.describe, range(len(bundles))))}")
            deployment.endpoint = f"http://{config.listen.reachable(group.addresses[0])}"
            group.start(self._specs(group, model, device, engine_env))
            steering = deployment.steering = Boot(deployment, self._blueprint, group, device, self._check_stop).run()
            deployment.enter("ready", f"serving at {deployment.endpoint}")
            self._on_ready(deployment)
            self._watch(group, steering)
        except _Stopped:
            serving = deployment.state == "ready"
            deployment.enter(
                "stopping", "finishing the running requests; Ctrl-C again drops them" if serving else "ending the boot"
            )
            if serving:
                group.drain(hurry=lambda: self._signals > 1)
        except TidegateError as error:
            deployment.enter("failed", str(error).partition("\n")[0])
            raise
        finally:
            group.dissolve()

    def _placements(self) -> list[Placement]:
        return self._config.placement or [Placement()] * self._config.parallel.nodes

    def _specs(self, group: "Group", model: str, device: str, engine_env: dict[str, str]) -> list[LaunchSpec]:
        blueprint, config, port = self._blueprint, self._config, group.free_port()
        env = {name: value for name, value in config.env.items() if name not in blueprint.hand_tuning.taken}
        return [
            LaunchSpec(
                engine=config.engine,
                model=model,
                served_name=config.model,
                device=device,
                layout=config.layout,
                node_rank=node_rank,
                node_addresses=tuple(group.addresses),
                rendezvous_port=port,
                listen=config.listen,
                python=blueprint.python,
                engine_args=tuple(config.engine_args),
                env=engine_env | env | node.env,
                adapters=blueprint.adapters,
                limit_bytes=config.memory.limit,
                probe=config.memory.probe,
                observe=config.memory.mode == "observe",
                max_chunk_tokens=config.prefill.max_chunk_tokens,
                context_tokens=config.max_context_tokens,
                boot_timeout_s=config.boot_timeout_s,
                log_path=str(blueprint.state_folder / f"engine-{node_rank}.log"),
                folder=str(blueprint.folder),
            )
            for node_rank, node in enumerate(self._placements())
        ]

    def _watch(self, group: "Group", steering: "Steering") -> None:
        # A knob change waits for the running step, and watching must not.
        threading.Thread(target=self._tune, args=(steering,), name="tuner", daemon=True).start()
        while True:
            self._check_stop()
            views = group.observe(WATCH_EVERY_S)
            self._deployment.record(views)
            group.raise_on_trouble(views)

    def _tune(self, steering: "Steering") -> None:
        deployment, read = self._deployment, functools.partial(sources.from_registry, self._registry)
        if url := self._config.metrics.prometheus_url:
            warn = functools.partial(deployment.events.add, "warning")
            read = functools.partial(sources.Prometheus(url, self._config.deployment_name, self._registry, warn).read)
        last_error = ""
        while not deployment.stop_requested.wait(TUNE_EVERY_S) and deployment.state == "ready":
            try:
                steering.tick(read(), time.monotonic())
            except Exception as error:  # or tuning would end without a word
                if repr(error) != last_error:
                    deployment.events.add("warning", f"the tuner failed, and tries again: {error!r}")
                last_error = repr(error)

    def _catch_signals(self) -> None:
        def count(*_: object) -> None:
            self._signals += 1

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, count)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, count)

    def _check_stop(self) -> None:
        if self._signals or self._deployment.stop_requested.is_set():
            raise _Stopped


@contextlib.contextmanager
def _metrics_server(registry: CollectorRegistry, listen: Address) -> Iterator[None]:
    try:
        server, _ = start_http_server(listen.port, listen.host, registry)
    except OSError as error:
        raise TidegateError(f"metrics.listen: cannot listen on {listen}: {error.strerror}") from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
