"""What a service's unit runs: wait until this machine's agent can start, and then become it."""

import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from tidegate.controller.config.source import Source
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts.attending import claim
from tidegate.controller.processes.hosts.orders import ENDING, Orders, run_folder
from tidegate.controller.processes.service.record import VARIABLE, Service
from tidegate.controller.state.leases import lease_of
from tidegate.workers.agent import beacon
from tidegate.workers.agent.children import say
from tidegate.workers.node import network
from tidegate.workers.spec import Address

POLL_S = 0.5


def main(path: Path) -> None:
    """Return only if the deployment runs already. That is no failure, or systemd would undo its `tidegate stop`."""
    service = Service.read(path)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(service.env | {VARIABLE: str(path)})
    if service.orders is None:
        _start_alone(service, path)
    elif service.index == 0:
        _start_first_host(service, service.orders)
    else:
        _start_other_host(path)
    say(f"{service.name} is running already.")


def _start_alone(service: Service, path: Path) -> None:
    lease = lease_of(Path(service.log).parent)
    if lease is None or not lease.is_running:
        os.environ.update(
            Source(str(path)).as_env()
        )  # the agent passes one on, though the controller reads the service
        _become(service, [*program("agent"), service.own_command])


def _start_first_host(service: Service, orders: Orders) -> None:
    address = orders.addresses[0]
    if not _is_up(address):  # a cable between two hosts may get its address only once both are on
        say(f"Waiting for this host's address {address}.")
    while not _is_up(address):
        time.sleep(POLL_S)
    _become_host_agent(service, orders)


def _start_other_host(path: Path) -> NoReturn:
    say("Waiting for the first host.")
    while True:
        service = Service.read(path)  # another install may have changed it
        assert service.orders is not None
        if _is_up(service.orders.addresses[service.index]) and _first_host_runs(service.orders):
            _become_host_agent(service, service.orders)
        time.sleep(POLL_S)


def _is_up(address: str) -> bool:
    try:
        network.try_bind(Address(address, 0))
    except OSError:
        return False
    return True


def _first_host_runs(orders: Orders) -> bool:
    try:
        return beacon.read(Address(orders.addresses[0], orders.beacon_port)) != ENDING
    except OSError:
        return False


def _become_host_agent(service: Service, orders: Orders) -> None:
    """Return if the host has an agent already."""
    folder = run_folder(orders.name)
    if (lock := claim(folder, orders)) is not None:
        (folder / "output").unlink()
        (folder / "output").symlink_to(service.log)  # where `serve --hosts` follows it
        os.set_inheritable(lock, True)
        _become(service, [*program("hosts.agent"), str(folder), str(lock)])


def _become(service: Service, command: list[str]) -> NoReturn:
    log = Path(service.log)
    log.parent.mkdir(0o700, parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    say(f"Starting {service.name}. Its output is in {log}.")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except (TidegateError, OSError) as error:
        sys.exit(f"error: {error}")
