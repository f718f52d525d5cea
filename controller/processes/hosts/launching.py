"""`serve --hosts` up to the start: check every host, choose the network, and put Tidegate on each."""

import base64
import contextlib
import dataclasses
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tidegate.controller.cluster import fabric
from tidegate.controller.config.schema import state_folder
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import key_header, presence
from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts import bundle, checks, first_ports, gateway_copies, homes
from tidegate.controller.processes.hosts.fitting import fit_to_hosts
from tidegate.controller.processes.hosts.inquiry import Inquiry, is_this_machine
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.processes.hosts.request import Request, read_request
from tidegate.controller.processes.hosts.ssh import Shell, port_forward
from tidegate.controller.processes.hosts.survey import Survey
from tidegate.workers.engines import ENGINES
from tidegate.workers.node import network
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE, Address


@dataclass(frozen=True)
class Prepared:
    """Hosts that have Tidegate and are fit to serve, or that serve already."""

    request: Request  # with all its ports
    shells: Mapping[str, Shell]
    surveys: Mapping[str, Survey]
    orders: Orders
    is_new: bool
    forwards: Mapping[str, Address]


def serve(source: Source, hosts_option: str, own_command: str) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ready = prepare(read_request(source, hosts_option, _note), own_command, forwards_ports=True)
    request, orders = ready.request, ready.orders
    if not ready.is_new:
        print(f"{orders.name} is already running on these hosts. Following it; Ctrl-C stops it.")
        if not orders.digest:
            print("An apply has changed its config. `tidegate apply --dry-run` shows how this one differs.")
    tidegate = Path(orders.pythons[0]).with_name("tidegate")
    admin = request.config.admin.listen.reachable()
    stop = shlex.join([str(tidegate), "stop", "--admin", str(admin)])
    print(f"It serves on if this terminal closes. Then run this command again, or on {request.hosts[0]}: {stop}")
    _follow(request, ready.shells, orders, ready.forwards, ready.is_new)


def prepare(request: Request, own_command: str, forwards_ports: bool) -> Prepared:
    if not shutil.which("ssh"):
        raise Refusal("--hosts needs `ssh` on the PATH")
    print(f"Checking {', '.join(request.hosts)}.", flush=True)
    forwards: dict[str, Address] = {}
    taken: dict[str, str] = {}
    with Inquiry(request) as inquiry:
        if first := inquiry.surveys.get(request.hosts[0]):
            request = first_ports.assign(request, first, _note)
            if forwards_ports:
                forwards, taken = _forwards(request, first, inquiry.shells[request.hosts[0]])
        # Or `tidegate stop` would end whichever deployment has that port.
        problems = [*request.problems, *filter(None, [taken.pop("admin.listen", None)])]
        if first is None or first.running is None:
            orders = None
            wiring = _check(request, inquiry, problems)
        elif problems:
            raise Refusal(f"{request.config.deployment_name} is already running on {request.hosts[0]}", *problems)
        else:
            orders = _running_orders(request, first, inquiry.surveys)
            wiring = []
    if orders is None:
        for host, host_wiring in zip(request.hosts, wiring, strict=True):
            print(f"{host}: {host_wiring.description}")
        orders = _new_orders(request, inquiry.surveys, wiring, own_command)  # it may refuse, so no host is changed yet
        lacking = {host: survey for host, survey in inquiry.surveys.items() if bundle.needed_bytes(survey)}
        for host, survey in lacking.items():
            print(f"{host}: putting Tidegate and Ray into {bundle.folder_on(survey)}", flush=True)
        bundle.install(inquiry.shells, lacking)
    for problem in taken.values():
        print(f"warning: {problem}", file=sys.stderr)
    return Prepared(request, inquiry.shells, inquiry.surveys, orders, bool(wiring), forwards)


def _note(sentence: str) -> None:
    print(f"Note: {sentence}")


def _check(request: Request, inquiry: Inquiry, known: Sequence[str]) -> list[fabric.Wiring]:
    """Choose each host's network, or raise with every problem of every host."""
    surveys = inquiry.surveys
    config = next(iter(request.models.values()))
    wiring = []
    needed_bytes = {host: bundle.needed_bytes(survey) for host, survey in surveys.items()}
    problems = [*known, *inquiry.problems, *checks.problems(request, surveys, needed_bytes)]
    if len({survey.identity for survey in surveys.values()}) == len(request.hosts):
        hosts = [
            fabric.Host(name, survey.interfaces, survey.rdma, survey.reached_at, survey.resolved, survey.settings)
            for name, survey in surveys.items()
        ]
        try:
            variable = ENGINES[config.engine].address_variable
            wiring = fabric.wire(hosts, request.placements, request.env, variable, inquiry.faults)
        except Refusal as refusal:
            problems += refusal.problems
    if problems:
        raise Refusal(*problems)
    return wiring


def _running_orders(request: Request, first: Survey, surveys: Mapping[str, Survey]) -> Orders:
    with contextlib.suppress(ValueError):
        orders = Orders.from_plain(first.running or {})
        in_place = all(
            host not in surveys or address in (interface.address for interface in surveys[host].interfaces)
            for host, address in zip(request.hosts, orders.addresses, strict=True)
        )
        if orders.index == 0 and orders.digest in ("", request.digest()) and in_place:
            return orders
    raise Refusal(
        f"{request.hosts[0]}: {request.config.deployment_name} is already running there, with another config or other "
        f"hosts. Change `name`, or, to stop it, {checks.way_to_end(first)}"
    )


def _new_orders(
    request: Request, surveys: Mapping[str, Survey], wiring: Sequence[fabric.Wiring], own_command: str
) -> Orders:
    first = surveys[request.hosts[0]]
    home = str(Path.home())
    document, files = request.with_files(first.run_folder)
    copies_gateway_files = not is_this_machine(first)
    if copies_gateway_files:
        contents = gateway_copies.read(gateway_copies.originals(document, request.folder))
        files |= {name: base64.b64encode(content).decode() for name, content in contents.items()}
        document = gateway_copies.pointed(document, request.folder, first.run_folder)
    orders = Orders(
        name=request.config.deployment_name,
        digest=request.digest(),
        addresses=[host.address for host in wiring],
        pythons=[str(bundle.folder_on(survey) / "bin/python") for survey in surveys.values()],
        homes=[survey.home for survey in surveys.values()],
        ray_port=first.ports[0],
        beacon_port=first.ports[1],
        ray_token=secrets.token_hex(),
        in_container=any(config.container for config in request.models.values()),
        files=files,
        env={ADMIN_TOKEN_VARIABLE: os.environ.get(ADMIN_TOKEN_VARIABLE, "")},
        stated_addresses=[host.stated.address for host in wiring],
        found_env=[{name: host.env[name] for name in host.env if name not in host.stated.env} for host in wiring],
        found_pythons=checks.engine_pythons(request, surveys),
        other_names=checks.other_names(surveys),
        fewest_gpus=checks.fewest_gpus(surveys),
        assigned_ports=request.assigned_ports,
        foreign_home=home if homes.is_foreign(home, list(surveys.values())) else "",
        copies_gateway_files=copies_gateway_files,
        key_header=str(_local_state_folder(request) / key_header.NAME),
        own_command=own_command,
        last_output=f"{first.state_folder}/serve.log",
    )
    document, folder = fit_to_hosts(document, str(request.folder), orders)
    return dataclasses.replace(orders, document=document, folder=folder)


def _local_state_folder(request: Request) -> Path:
    """Return the usual state folder, since `state_dir` may not exist on this machine."""
    return state_folder(request.config.model_copy(update={"state_dir": None}), request.folder)


def _forwards(request: Request, first: Survey, shell: Shell) -> tuple[dict[str, Address], dict[str, str]]:
    """Return, by key, the first host's listeners to bring to this machine's loopback, and why others cannot be."""
    if is_this_machine(first):
        return {}, {}
    forwards = {}
    taken = {}
    for key, listen in request.config.listeners.items():
        address = listen.reachable()
        if re.fullmatch(r"127\.[\d.]+|::1|localhost", address.host):
            if not presence.is_shown(str(request.config.admin.listen)):
                shell.cancel([port_forward(address)])  # that of a `serve` that was killed
            try:
                network.try_bind(address)
                forwards[key] = address
            except OSError:
                taken[key] = f"{key}: {address} is taken on this machine, so it cannot lead to {request.hosts[0]}"
    return forwards, taken


def _follow(
    request: Request, shells: Mapping[str, Shell], orders: Orders, forwards: Mapping[str, Address], is_new: bool
) -> NoReturn:
    """Go on in a smaller process. The orders have secrets, so they pass through a file that has no name."""
    plan: dict[str, object] = {
        "shells": [dataclasses.asdict(shell) for shell in shells.values()],
        "orders": orders.plain(),
    }
    watched = gateway_copies.originals(request.document, request.folder) if orders.copies_gateway_files else {}
    plan["watched"] = {name: str(path) for name, path in watched.items()}
    if orders.copies_gateway_files:  # the first host is another machine
        admin = dataclasses.astuple(request.config.admin.listen)
        plan["state"] = {"folder": str(_local_state_folder(request)), "admin": admin}
    if key := key_header.client_key(next(iter(request.models.values())), request.folder, {}):
        plan["key_header"] = str(key_header.save(key, _local_state_folder(request)) or "")
    with tempfile.TemporaryFile("w+") as file:
        addresses = {key: dataclasses.astuple(address) for key, address in forwards.items()}
        json.dump(plan | {"forwards": addresses, "is_new": is_new, "admin": str(request.config.admin.listen)}, file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        sys.stdout.flush()
        os.execv(sys.executable, [*program("hosts.following"), str(file.fileno())])
