"""Choose the ports that a config leaves open. Pure.

A deployment keeps the ports that it last had, so that its clients find the same model after a restart. A new one gets
the usual ports, unless the machine is shared with another deployment.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tidegate.controller.errors import Refusal
from tidegate.controller.state.leases import ADMIN, LOOPBACK, SPAN, USUAL_PORTS, Lease
from tidegate.workers.spec import Address


@dataclass(frozen=True)
class Choice:
    ports: dict[str, int]  # by config key
    notes: list[str]


def choose(
    stated: Mapping[str, Address], last: Lease | None, others: Sequence[Lease], busy_ports: Collection[int]
) -> Choice:
    """Choose a port for each key that is not stated. `last` is this deployment's own lease."""
    ports = {}
    notes = []
    taken = {*busy_ports, *(address.port for address in stated.values())}
    last_ports = last.assigned_ports if last else {}
    admin_port = USUAL_PORTS[ADMIN]
    # It may be another user's Tidegate, whose endpoint does not listen yet.
    has_stranger = ADMIN not in stated and admin_port in busy_ports and not _holders(admin_port, others)
    for key, usual in USUAL_PORTS.items():
        if key in stated:
            continue
        if last and key in last_ports and (last.is_held or not _holders(last_ports[key], others)):
            ports[key] = last_ports[key]
            continue
        owners = _owners(usual, others)
        neighbours = [lease for lease in others if _has_moved(lease)]
        is_shared = _holders(usual, others) or (owners and any(lease.is_held for lease in neighbours))
        if is_shared or has_stranger:
            ports[key] = _next_port(key, taken, others)
            reason = f"{usual} is {owners[-1].name}'s" if is_shared else f"another program has port {admin_port}"
            notes.append(f"{key} gets port {ports[key]}, now and at later starts, since {reason}")
        else:
            ports[key] = usual
            if key == "listen" and owners and neighbours:
                notes.append(f"port {usual} last served {owners[-1].name}, whose clients will now reach this model")
    return Choice(ports, notes)


def _next_port(key: str, taken: Collection[int], others: Sequence[Lease]) -> int:
    """Return a free port that no deployment has had, since an ended one's clients may still call."""
    ports = range(USUAL_PORTS[key] + 1, USUAL_PORTS[key] + SPAN)
    for port in ports:
        if port not in taken and not _owners(port, others):
            return port
    raise Refusal(f"{key}: every port from {ports[0]} to {ports[-1]} is taken or kept for a deployment; set one")


def _owners(port: int, leases: Sequence[Lease]) -> list[Lease]:
    return [lease for lease in leases if f"{LOOPBACK}:{port}" in lease.addresses.values()]


def _holders(port: int, leases: Sequence[Lease]) -> list[Lease]:
    return [lease for lease in _owners(port, leases) if lease.is_held]


def _has_moved(lease: Lease) -> bool:
    return any(port != USUAL_PORTS[key] for key, port in lease.assigned_ports.items())
