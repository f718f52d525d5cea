"""`service install` and `service remove`, on the machine where they are typed."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from tidegate.controller.config.changes import changes
from tidegate.controller.config.resolved import ResolvedConfig, examine
from tidegate.controller.config.schema import Config
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.controller.processes import kept_config, ports
from tidegate.controller.processes.family import is_embedded
from tidegate.controller.processes.hosts import launching
from tidegate.controller.processes.hosts.request import read_request
from tidegate.controller.processes.service import places, units, variables
from tidegate.controller.processes.service.places import Link, Place
from tidegate.controller.processes.service.record import VARIABLE, Service
from tidegate.controller.state.leases import lease_of, read_leases, service_file


def install_here(source: Source, own_command: str) -> None:
    if not is_embedded():
        raise Refusal("a service starts a Ray of its own, and RAY_ADDRESS is set; unset it, or use --hosts")
    resolved = examine(source, _note).require_sound()
    name = resolved.config.deployment_name
    _require_same_hosts(name, [])
    passed_names = variables.passed_names([model.config for model in resolved.models], resolved.folder)
    env = shell_env = variables.kept(os.environ, passed_names)
    running_in = ""
    is_started_by_hand = False
    if (lease := lease_of(resolved.state_folder)) and lease.is_running:
        running_in = lease.run_folder
        _require_same_config(resolved, Path(running_in))
        with contextlib.suppress(psutil.Error):  # it may have been started in another terminal, with a key
            agents_env = psutil.Process(lease.pid).environ()
            env = variables.kept(agents_env, passed_names)
            is_started_by_hand = VARIABLE not in agents_env
    if differing := sorted(variable for variable in shell_env if shell_env[variable] != env.get(variable)):
        _note(f"the service keeps {', '.join(differing)} as {name} has them now, and not as this shell has")
    service = Service(name, str(resolved.state_folder / "serve.log"), own_command, env).with_config(resolved)
    _install({Place.here(name): service}, resolved.config, passed_names, running_in)
    _say_installed(name, bool(running_in))
    if is_started_by_hand:
        start = f"systemctl --user start {units.name_of(name)}"
        print(f"Until then it ends with its `serve`. To hand it to systemd now, stop it and run `{start}`.")
    print(f"Look at it with `{own_command} status --name {name}`.")


def install_on_hosts(source: Source, hosts_option: str, own_command: str) -> None:
    request = read_request(source, hosts_option, _note)
    name = request.config.deployment_name
    _require_same_hosts(name, request.hosts)
    ready = launching.prepare(request, own_command, forwards_ports=False)
    first, orders = ready.surveys[request.hosts[0]], ready.orders
    services = {}
    for index, host in enumerate(request.hosts):
        if host not in ready.surveys:
            raise Refusal(f"{host} does not answer; `ssh {host}` must work without asking anything")
        service = Service(name, f"{ready.surveys[host].state_folder}/serve.log", own_command)
        if index == 0:
            service = dataclasses.replace(
                service,
                document=orders.document,
                folder=orders.folder,
                orders=dataclasses.replace(orders, document={}),
                run_folder=first.run_folder,
            )
        else:
            service = dataclasses.replace(service, orders=orders.for_other_host(index))
        services[Place(service.label, ready.shells[host], orders.pythons[index])] = service
    earlier_hosts = places.remembered_hosts(name)
    places.remember_hosts(name, list(services))  # first, so that `remove` finds what an interrupted install has left
    try:
        passed_names = variables.passed_names(request.models.values(), request.folder)
        _install(services, request.config, passed_names, "" if ready.is_new else first.run_folder)
    except Undone:
        places.remember_hosts(name, earlier_hosts)
        raise
    if not orders.digest:
        print("An apply has changed its config. The service has the one that runs.")
    _say_installed(name, not ready.is_new)
    status = shlex.join([str(Path(orders.pythons[0]).with_name("tidegate")), "status", "--name", name])
    print(f"Look at it on {request.hosts[0]} with `{status}`. `serve --hosts` brings its ports to this machine.")


def remove(name: str | None) -> None:
    names = places.installed_names()
    if not names:
        raise Refusal("no service is installed on this machine, or from it")
    if name is None and len(names) > 1:
        raise Refusal(f"several services are installed; choose with --name: {', '.join(names)}")
    if name not in (None, *names):
        raise Refusal(f"no service is named {name}; installed: {', '.join(names)}")
    name = name or names[0]
    hosts = places.remembered_hosts(name)
    with contextlib.suppress(TidegateError):  # what cannot be read can still be removed
        if not hosts and (orders := Service.read(service_file(name)).orders) and len(orders.addresses) > 1:
            _note(f"it was installed from another machine; run this on {', '.join(orders.addresses[1:])} too")
    problems = {}
    for place in hosts or places.local_places(name):  # the first host first, so that requests can finish
        with contextlib.closing(Link(place, {"remove": place.label})) as link:
            problems[place] = link.problems()
    places.remember_hosts(name, [host for host in hosts if problems[host]])
    if lines := [problem for of_place in problems.values() for problem in of_place]:
        lines.append("The service is still installed there. Run this again once that is mended.")
        if hosts:
            lines.append(f"If that host is gone for good, delete {places.hosts_file(name)}.")
        raise TidegateError("\n".join(lines))
    print(f"Removed the service {name}.")
    if any(lease.name == name and lease.is_running for lease in read_leases()):
        print(f"The {name} that was started with `serve` runs on.")


class Undone(TidegateError):
    """An install has failed, and every machine is as it was."""


class Unfit(Undone, Refusal):
    """A machine cannot have a service."""


def _install(services: Mapping[Place, Service], config: Config, passed_names: list[str], running_in: str) -> None:
    """Install on all machines, or on none. `running_in` is the run folder on the first, if the deployment runs."""
    shared = {
        "timeouts": dataclasses.asdict(units.Timeouts(config.boot_timeout_s, config.drain_timeout_s)),
        "passed_names": passed_names,
    }
    with contextlib.ExitStack() as stack:
        links = []
        for place, service in services.items():
            request = shared | {"service": service.plain(), "running_in": "" if service.index else running_in}
            links.append(stack.enter_context(contextlib.closing(Link(place, request))))
        if problems := [problem for link in links for problem in link.problems()]:
            raise Unfit(*problems)
        changed: list[Link] = []
        for link in reversed(links):  # the first host starts last, and its boot is the test of all
            link.tell("install")
            changed.insert(0, link)
            try:
                problems = link.problems()
            except KeyboardInterrupt:
                print("\nThe service stays, and boots on. `tidegate service remove` takes it away.")
                raise
            if problems:
                _undo(changed, problems)


def _undo(links: Sequence[Link], problems: Sequence[str]) -> NoReturn:
    left = []
    for link in links:
        link.tell("undo")
        left += link.problems()
    if left:
        lines = [*problems, *left, "The service may be installed in part. Install it again, or remove it."]
        raise TidegateError("\n".join(dict.fromkeys(lines)))
    raise Undone("\n".join([*problems, "This config is not installed. A service that was there before is as it was."]))


def _require_same_hosts(name: str, hosts: Sequence[str]) -> None:
    installed = [place.shell.host for place in places.remembered_hosts(name)]
    is_here = not installed and service_file(name).exists()
    if is_here and bool(Service.read(service_file(name)).orders) != bool(hosts):
        where = "on this machine alone" if hosts else "on hosts, of which this is the first"
    elif installed and installed != list(hosts):
        where = f"on {','.join(installed)}"
    else:
        return
    raise Refusal(f"{name} is installed {where}; run `tidegate service remove --name {name}` first, or change `name`")


def _require_same_config(wanted: ResolvedConfig, run_folder: Path) -> None:
    """A config that has never booted must not wait for a reboot to show that it cannot."""
    running = kept_config.load(run_folder)
    name = wanted.config.deployment_name
    if running is None:
        raise Refusal(f"{name} is running, and its config cannot be read; stop it, and install again")
    wanted = dataclasses.replace(wanted, document=ports.filled(wanted.document, ports.kept(wanted.config, running)))
    if differences := changes(running, wanted):
        way_out = "Bring it to this one with `tidegate apply`, or stop it. Then install again."
        raise Refusal(f"{name} is running with another config:", *map(str, differences), way_out)


def _say_installed(name: str, was_running: bool) -> None:
    state = "It was running already, and runs on undisturbed" if was_running else "It serves"
    print(f"Installed {units.name_of(name)}. {state}, and comes back after a reboot.")


def _note(sentence: str) -> None:
    print(f"Note: {sentence}")
