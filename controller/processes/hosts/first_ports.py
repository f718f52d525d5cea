"""The ports that a config leaves open must be free on the first host, and on the machine that they are forwarded to."""

import os
from collections.abc import Callable

from tidegate.controller import storage
from tidegate.controller.config.loading import parse_config
from tidegate.controller.processes import port_choice, ports
from tidegate.controller.processes.hosts.inquiry import is_this_machine
from tidegate.controller.processes.hosts.request import Request
from tidegate.controller.processes.hosts.survey import Survey
from tidegate.controller.state import leases
from tidegate.controller.state.leases import LOOPBACK, Lease, read_leases


def assign(request: Request, first: Survey, note: Callable[[str], None]) -> Request:
    """Return the request with all its ports, and take their lease on this machine for as long as this process lives."""
    host = request.hosts[0]
    with storage.locked(leases.file().parent):
        local = [] if is_this_machine(first) else read_leases()
        there = [lease for lease in first.leases if (lease.host, lease.state_folder) == ("", first.state_folder)]
        here = [lease for lease in read_leases() if (lease.host, lease.state_folder) == (host, first.state_folder)]
        last = next(iter([*there, *here]), None)
        others = [lease for lease in (*first.leases, *local) if lease not in (*there, *here)]
        busy_ports = {*first.busy_ports, *leases.busy_ports()}
        choice = port_choice.choose(ports.stated(request.config), last, others, busy_ports)
        document = ports.filled(request.document, choice.ports)
        config = parse_config(document)
        process = leases.stamp(os.getpid())
        if process and not any(lease.is_running for lease in here):
            addresses = ports.addresses(config)
            ports.save(Lease(config.deployment_name, first.state_folder, host, addresses, [*choice.ports], process))
    for sentence in choice.notes:
        note(sentence)
    problems = [
        f"{host}: {key}: cannot serve on {LOOPBACK}:{port}: Address already in use"
        for key, port in choice.ports.items()
        if port in first.busy_ports and first.running is None
    ]
    return Request(request.hosts, config, document, request.folder, [*request.problems, *problems], choice.ports)
