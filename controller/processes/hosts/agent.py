"""A host's agent under `serve --hosts`. It keeps Ray and the engine, and on the first host the controller too.

It needs no SSH link.
"""

import fcntl
import os
import resource
import secrets
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tidegate.controller.processes.controller_child import ControllerChild
from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts import clearing, temporary
from tidegate.controller.processes.hosts.orders import ENDING, ORDERS_VARIABLE, Orders
from tidegate.controller.processes.ray_child import RayChild, RayNode, ray_env
from tidegate.controller.processes.service import record
from tidegate.controller.state.run_folder import RunFolder
from tidegate.workers.agent import beacon, detached
from tidegate.workers.agent.children import StopSignals, keep, say
from tidegate.workers.agent.node import Node
from tidegate.workers.node.home import FIRST_HOME_VARIABLE, OWN_HOME_VARIABLE
from tidegate.workers.runtimes.guard import Guarded
from tidegate.workers.spec import Address

ASK_EVERY_S = 0.5
REFUSED_S = 30  # a firewall that reloads refuses for less
SILENT_S = 3600  # it may be only the cable
_FROM_A_LOGIN_SCRIPT = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")


class FirstHost:
    """What another host knows of the first, from the beacon of its agent."""

    def __init__(self, read_beacon: Callable[[], str], clock: Callable[[], float] = time.monotonic) -> None:
        self._read_beacon = read_beacon
        self._clock = clock
        self._heard_at = self._unrefused_at = clock()
        self.epoch = ""  # of its Ray, once that is up: AGENT-STARTS
        self.is_gone = False

    def ask(self) -> None:
        """Refusals come from a host that is up and has no agent."""
        try:
            epoch = self._read_beacon() or self.epoch
            # A service's next agent has the same beacon, and knows nothing of the engine that runs here.
            is_another_agent = self.epoch and epoch.rpartition("-")[0] != self.epoch.rpartition("-")[0]
            if epoch == ENDING or is_another_agent:
                self.is_gone = True
                return
            self.epoch = epoch
            self._heard_at = self._unrefused_at = self._clock()
        except ConnectionRefusedError:
            pass
        except OSError:
            self._unrefused_at = self._clock()
        now = self._clock()
        self.is_gone = now - self._unrefused_at > REFUSED_S or now - self._heard_at > SILENT_S

    def watch(self) -> None:
        while not self.is_gone:
            self.ask()
            time.sleep(ASK_EVERY_S)


class HostAgent:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._signals = StopSignals()
        self._orders = orders = Orders.read(folder)
        self._host = orders.addresses[orders.index]
        self._head = Address(orders.addresses[0], orders.ray_port)
        self._beacon = Address(orders.addresses[0], orders.beacon_port)
        self._ray_env = ray_env(folder / "ray-token", spans_hosts=len(orders.addresses) > 1)
        self._node = Node(is_hurried=lambda: self._stops() > 1)

    def run(self) -> int:
        """Return the exit status."""
        self._set_variables()
        self._node.listen(detached.key_of(self._orders.name, str(self._head)))
        return self._keep_first_host() if self._orders.index == 0 else self._keep_other_host()

    def _keep_first_host(self) -> int:
        orders = self._orders
        folder = self._folder
        ray = self._ray(lambda: RayNode(self._host, self._head))
        agent = secrets.token_hex(8)  # a process id may be the same after a reboot
        has_ended = False

        def epoch() -> str:
            if has_ended:
                return ENDING
            return f"{agent}-{ray.endings}" if ray.is_up else ""

        beacon.start(self._beacon, epoch)
        env = os.environ | self._ray_env | orders.env
        env |= {"RAY_ADDRESS": str(self._head), ORDERS_VARIABLE: str(folder)}
        env |= {"TMPDIR": str(folder / "tmp"), "PYTHONIOENCODING": "utf-8"}
        controller = ControllerChild(RunFolder(folder), orders.own_command, env, self._stops)
        controller.depend_on(ray, str(self._head))

        def exit_status() -> int | None:
            return controller.final.status if controller.final else None

        status = keep([ray, self._node, controller], lambda: _status_of(ray) or exit_status())
        if record.VARIABLE in os.environ:  # no command follows a service and passes its end on to the other hosts
            has_ended = True
            time.sleep(2 * ASK_EVERY_S)
        return status

    def _keep_other_host(self) -> int:
        first = FirstHost(lambda: beacon.read(self._beacon))
        threading.Thread(target=first.watch, name="first-host", daemon=True).start()
        ray = self._ray(lambda: RayNode(self._host, self._head, epoch=first.epoch) if first.epoch else None)
        return keep([ray, self._node], lambda: 0 if self._stops() or first.is_gone else _status_of(ray))

    def _ray(self, wanted: Callable[[], RayNode | None]) -> RayChild:
        return RayChild(self._folder, self._folder / "ray", self._ray_env, wanted)

    def _set_variables(self) -> None:
        """Ray and the engine inherit them."""
        orders = self._orders
        for name in _FROM_A_LOGIN_SCRIPT:
            os.environ.pop(name, None)
        os.environ.update({OWN_HOME_VARIABLE: orders.homes[orders.index], FIRST_HOME_VARIABLE: orders.homes[0]})
        os.environ.update(orders.found_env[orders.index])  # an entry of `models` may be seated on any host
        if not orders.in_container:  # that has a /tmp of its own, and Podman may keep its state in the host's
            os.environ["TMPDIR"] = str(self._folder / "tmp")

    def _stops(self) -> int:
        return (self._folder / "stops").stat().st_size + self._signals.count()


def _status_of(ray: RayChild) -> int | None:
    if not ray.failure:
        return None
    say(f"error: Ray did not start: {ray.failure}")
    return 1


def main(folder: Path, lock: int) -> int:
    """The guard has the folder's lock too, on a descriptor that its shell leaves alone."""
    guards_lock = fcntl.fcntl(lock, fcntl.F_DUPFD_CLOEXEC, 10)
    cleanup = [*program("hosts.clearing"), str(folder)]
    guard = Guarded(["true"], cleanup=cleanup, pass_fds=[guards_lock])
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # Ray needs the first, and RDMA the second
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    try:
        temporary.make(folder / "tmp")
        status = HostAgent(folder).run()
    except OSError as error:
        say(f"error: the agent did not start: {error}")
        status = 1
    (folder / "status").write_text(str(status))
    clearing.clear(folder)
    guard.kill()
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
