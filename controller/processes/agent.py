"""`tidegate serve` itself, which is an agent. On a cluster its only child is the controller, and else it keeps all."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tidegate.controller.config.source import Source
from tidegate.controller.processes.controller_child import ControllerChild
from tidegate.controller.processes.family import is_embedded, program
from tidegate.controller.processes.ray_child import RayChild, RayNode, ray_env
from tidegate.controller.state.run_folder import RunFolder
from tidegate.workers.agent import detached
from tidegate.workers.agent.children import StopSignals, keep, say
from tidegate.workers.agent.node import Node
from tidegate.workers.node import network
from tidegate.workers.runtimes.guard import Guarded
from tidegate.workers.spec import Address

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
MOST_WORKERS = 64  # on one machine without a GPU, where each takes one of Ray's CPUs, which limit nothing
STOP_SIGNAL_S = 3  # `ray job stop` may end the shell that has started this process just before it signals this one


def main(own_command: str) -> int:
    signals = StopSignals()
    source = Source.take_from_env()  # an engine inherits this process's variables
    env = os.environ | source.as_env()
    with _private_folder("tidegate-serve-") as folder:
        if is_embedded():
            return _keep_all(RunFolder(folder), own_command, env, signals)
        return _keep_controller(ControllerChild(RunFolder(folder), own_command, env, signals.count), signals)


def _keep_all(run: RunFolder, own_command: str, env: Mapping[str, str], signals: StopSignals) -> int:
    """Keep Ray, the engine and the controller. Ray starts while the controller reads the config."""
    head = Address("127.0.0.1", network.free_port())
    token_file = run.path / "ray-token"
    token_file.write_text(secrets.token_hex())
    settings = ray_env(token_file, spans_hosts=False)
    env = {name: value for name, value in env.items() if name != "RAY_AUTH_TOKEN"}  # it would win over the file
    controller = ControllerChild(run, own_command, env | settings, signals.count)
    node = Node(is_hurried=lambda: signals.count() > 1)

    def wanted_ray() -> RayNode:
        if "deployment" in controller.facts:
            node.listen(detached.key_of(controller.facts["deployment"], str(head)))
        return RayNode(head.host, head, cpus=MOST_WORKERS)

    def exit_status() -> int | None:
        if ray.failure:
            say(f"error: the embedded Ray did not start: {ray.failure}")
            return 1
        return controller.final.status if controller.final else None

    with _private_folder("tidegate-ray-", "/tmp") as ray_folder:
        ray = RayChild(run.path, ray_folder / "ray", settings, wanted_ray)
        controller.depend_on(ray, str(head))
        return keep([ray, node, controller], exit_status)


def _keep_controller(controller: ControllerChild, signals: StopSignals) -> int:
    """Keep the controller. If this is killed, the engine stays for the next `serve`, unless a stop had begun."""
    guard: Guarded | None = None
    parent = os.getppid()
    parent_seen_at = time.monotonic()

    def has_lost_job() -> bool:
        """A job's folder and its `ray job stop` go with its Ray, so the deployment needs a new job."""
        nonlocal parent_seen_at
        if os.getppid() == parent or JOB_VARIABLE not in os.environ or signals.count():
            parent_seen_at = time.monotonic()
        return time.monotonic() - parent_seen_at > STOP_SIGNAL_S

    def finishing() -> list[str]:
        return [*program("finishing"), controller.facts["name"]]

    def exit_status() -> int | None:
        nonlocal guard
        if guard is None and signals.count() and "name" in controller.facts:
            # `ray job stop` kills this process 3 s after its signal, and a drain takes longer.
            guard = Guarded(["true"], cleanup=finishing(), cleanup_timeout_s=0)
        if has_lost_job():
            say("error: the Ray job has ended. The engine runs on; submit the job again to adopt it.")
            return 1
        return controller.final.status if controller.final else None

    status = keep([controller], exit_status)
    if controller.final and controller.final.is_unfinished and "name" in controller.facts:
        status = subprocess.run(finishing()).returncode or status
    if guard is not None:
        guard.kill()
    return status


@contextlib.contextmanager
def _private_folder(prefix: str, within: str | None = None) -> Iterator[Path]:
    """Yield a folder that is removed however this process ends."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=within))
    guard = Guarded(["true"], scratch=folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        guard.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
