"""The life of a controller: listen, connect to Ray, become the one controller of its name, and keep it serving."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server

from tidegate.controller import cluster, metrics, models
from tidegate.controller.admin.server import admin_server
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.controller.events import EventLog
from tidegate.controller.lessons import Lessons
from tidegate.controller.pins import Pins
from tidegate.controller.preflight import Blueprint
from tidegate.controller.processes.folder import HURRY_SIGNAL, RunFolder, stop_signals
from tidegate.workers.spec import Address


def serve(blueprint: Blueprint, run: RunFolder, events: EventLog, on_ready: Callable[[Deployment], None]) -> None:
    """Returns after a requested stop, and raises after a failure."""
    config, name = blueprint.config, blueprint.config.deployment_name
    with _alone_in(blueprint.state_folder):
        pins = Pins(blueprint.state_folder, events, read=run.read("journal") is None)
        deployment = Deployment(config, events, pins=pins, lessons=Lessons(blueprint.state_folder, events))
        registry, model = metrics.make_registry(deployment), _fetch_model(blueprint, run, deployment)
        _catch_signals(deployment)
        with admin_server(deployment, blueprint.admin_guard), _metrics_server(registry, config.metrics.listen):
            try:
                deployment.enter("starting", "starting Ray" if cluster.is_embedded() else "connecting to Ray")
                with cluster.session(run, config.parallel.nodes) as engine_env:
                    # Ray reads its settings when it is imported, and `cluster` makes them first.
                    from tidegate.controller.launching import Launcher
                    from tidegate.controller.recovery.keeper import Keeper
                    from tidegate.controller.reservation import claim

                    _catch_signals(deployment)  # Ray has put in its own
                    keeper = Keeper(
                        deployment, blueprint, run, Launcher(blueprint, model, engine_env), registry, on_ready
                    )
                    with claim(name):
                        keeper.take_charge()
                        run.write("in-charge", {"name": name, "embedded": cluster.is_embedded(), "pid": os.getpid()})
                        keeper.run()
            finally:
                deployment.stopped.set()


def _fetch_model(blueprint: Blueprint, run: RunFolder, deployment: Deployment) -> str:
    config = blueprint.config
    if not cluster.is_embedded():  # each node's engine downloads for itself
        return blueprint.model.source
    if run.read("model") is None:
        deployment.enter("starting", f"getting {config.model}")
        run.write("model", models.fetch(blueprint.model, config.engine_args, config.env.get("HF_TOKEN")))
    return str(run.read("model"))


def _catch_signals(deployment: Deployment) -> None:
    for number in stop_signals():
        signal.signal(number, lambda *_: deployment.stop_requested.set())
    signal.signal(HURRY_SIGNAL, lambda *_: deployment.hurry_requested.set())


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Two controllers of one name would overwrite each other's pins and logs, even on two clusters."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "controller.lock").open("a"))
        except OSError as error:
            raise Refusal(f"state_dir: cannot write to {folder}: {error.strerror}") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(
                f"another controller is running {folder.name} from {folder}; stop it, or change `name`"
            ) from None
        except OSError:  # a file system with no locks
            pass
        yield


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
