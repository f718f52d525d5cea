"""Choose each host's address, interface and RDMA devices. Pure, but for the test connections that it asks for."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tidegate.controller.config.schema import Placement
from tidegate.controller.errors import Refusal
from tidegate.workers.node.interfaces import GID_INDEX, GLOO, HCA, NCCL, Interface, RdmaPort

LOOPBACK = "127.0.0.1"
MAX_PLANS = 8

# Takes, for each host, the other hosts and their addresses that it is to try. Gives, for each of those, why it failed.
ConnectionTest = Callable[[Sequence[Sequence[tuple[int, str]]]], Sequence[Sequence[str | None]]]


@dataclass(frozen=True)
class Host:
    name: str
    interfaces: Sequence[Interface]
    rdma: Sequence[RdmaPort] = ()
    reached_at: str | None = None  # by SSH
    resolved: Mapping[str, str] = field(default_factory=dict)  # the addresses of the names in `placement`
    settings: Mapping[str, str] = field(default_factory=dict)  # from its login, its nccl.conf or an env file

    def interface_at(self, address: str | None) -> Interface | None:
        address = self.resolved.get(address or "", address)
        return next((interface for interface in self.usable if interface.address == address), None)

    @property
    def usable(self) -> list[Interface]:
        return [
            interface for interface in self.interfaces if interface.is_up and not interface.address.startswith("127.")
        ]


@dataclass(frozen=True)
class Wiring:
    address: str
    env: dict[str, str]  # the node's own
    description: str
    stated: Placement  # the operator's entry for it


def wire(
    hosts: Sequence[Host],
    placements: Sequence[Placement],
    env: Mapping[str, str],
    address_variable: str,
    test_connections: ConnectionTest,
) -> list[Wiring]:
    if len(hosts) == 1:
        description = "it is the only host, so Ray and the ranks stay on loopback"
        return [Wiring(LOOPBACK, placements[0].env, description, placements[0])]
    placements = _in_hosts_order(hosts, placements)
    envs = [{**host.settings, **env, **node.env} for host, node in zip(hosts, placements, strict=True)]
    problems = [
        f"{host.name}: {problem}; it has {_listed(host.usable)}"
        for host, host_env in zip(hosts, envs, strict=True)
        for problem in _env_problems(host, host_env, address_variable)
    ]
    if problems:
        raise Refusal(*problems)
    choices = [
        _choices(host, node, host_env, address_variable)
        for host, node, host_env in zip(hosts, placements, envs, strict=True)
    ]
    plan = _first_that_connects(hosts, _plans(hosts, choices), test_connections)
    return list(map(_wiring, hosts, placements, envs, plan, _ports(hosts, envs)))


def _wiring(
    host: Host, node: Placement, stated: dict[str, str], interface: Interface, ports: Sequence[RdmaPort]
) -> Wiring:
    chosen = {GLOO: interface.name, NCCL: f"={interface.name}"}  # without `=`, NCCL takes it as a prefix
    if ports:
        chosen[HCA] = "=" + ",".join(map(str, ports))
    added = {name: value for name, value in chosen.items() if name not in stated}
    clauses = [f"{interface.address} on {interface.name}"]
    if node.address and not host.interface_at(node.address):
        clauses[0] += f", in place of placement's {node.address}, which it does not have"
    clauses += [f"{name}={stated[name]} (yours)" for name in (GLOO, NCCL, HCA) if name in stated]
    clauses += [f"{name}={value}" for name, value in added.items()]
    if HCA not in chosen | stated:
        clauses.append("NCCL chooses the RDMA devices" if host.rdma else "no active RDMA device")
    kept = {name: stated[name] for name in host.settings}  # a container would not see them
    return Wiring(interface.address, kept | node.env | added, "; ".join(clauses), node)


def _in_hosts_order(hosts: Sequence[Host], placements: Sequence[Placement]) -> list[Placement]:
    """An entry's `env` is for the machine at its address, wherever that stands in `--hosts`."""
    matched: list[int | None] = []  # for each host, the index of its entry
    for host in hosts:
        entry = next((index for index, node in enumerate(placements) if host.interface_at(node.address)), None)
        matched.append(None if entry in matched else entry)
    unmatched = (index for index in range(len(placements)) if index not in matched)
    return [placements[next(unmatched) if entry is None else entry] for entry in matched]


def _env_problems(host: Host, env: Mapping[str, str], address_variable: str) -> Iterator[str]:
    if not host.usable:
        yield "no interface is up with an IPv4 address"
    address = env.get(address_variable)
    if address and address[0].isdigit() and not host.interface_at(address):
        yield f"{address_variable} is {address}, which is not its address"
    for name in (GLOO, NCCL):
        if env.get(name) and not _named(host, name, env[name]):
            yield f"{name} is {env[name]}, and no such interface is up there with an IPv4 address"


def _named(host: Host, variable: str, value: str) -> list[Interface]:
    """Gloo takes a list of names. NCCL takes prefixes, or names after `=`, and all others after `^`."""
    is_negated = value.startswith("^")
    listing = value.removeprefix("^")
    is_exact = variable == GLOO or listing.startswith("=")
    words = tuple(filter(None, listing.removeprefix("=").split(",")))

    def is_listed(interface: Interface) -> bool:
        return interface.name in words if is_exact else interface.name.startswith(words)

    return [interface for interface in host.usable if is_listed(interface) != is_negated]


def _choices(host: Host, node: Placement, env: Mapping[str, str], address_variable: str) -> list[Interface]:
    """Return the interfaces that the operator's values leave open."""
    if stated := host.interface_at(node.address) or host.interface_at(env.get(address_variable)):
        return [stated]
    for name in (GLOO, NCCL):
        if env.get(name):
            return _named(host, name, env[name])
    return host.usable


def _plans(hosts: Sequence[Host], choices: Sequence[Sequence[Interface]]) -> list[tuple[Interface, ...]]:
    """Return the plans, each with an interface for every host, the best first.

    A bridge such as Docker's has one address on all hosts, and is left out.
    """

    def merit(plan: Sequence[Interface]) -> tuple[bool, bool, int, int]:
        pairs = list(zip(hosts, plan, strict=True))
        on_one_network = len({interface.network for interface in plan}) == 1
        all_have_rdma = all(any(interface.name in port.interfaces for port in host.rdma) for host, interface in pairs)
        slowest_mbps = min(interface.speed_mbps for interface in plan)
        reached_by_ssh = [host for host, interface in pairs if interface.address == host.reached_at]
        return on_one_network, all_have_rdma, slowest_mbps, len(reached_by_ssh)

    # A host that is not on a network, or not by choice, may have a route to it.
    routed = [
        next((interface for interface in candidates if interface.address == host.reached_at), candidates[0])
        for host, candidates in zip(hosts, choices, strict=True)
    ]
    plans = [tuple(routed)]
    for network in dict.fromkeys(interface.network for interface in itertools.chain(*choices)):
        on_network = [
            next((interface for interface in candidates if interface.network == network), None)
            for candidates in choices
        ]
        if len(hosts) - on_network.count(None) > 1:
            plans.append(tuple(direct or fallback for direct, fallback in zip(on_network, routed, strict=True)))
    distinct = [plan for plan in dict.fromkeys(plans) if len({interface.address for interface in plan}) == len(hosts)]
    return sorted(distinct, key=merit, reverse=True)[:MAX_PLANS]


def _first_that_connects(
    hosts: Sequence[Host], plans: Sequence[Sequence[Interface]], test_connections: ConnectionTest
) -> Sequence[Interface]:
    if not plans:
        has = "; ".join(f"{host.name} has {_listed(host.usable)}" for host in hosts)
        raise Refusal(f"the hosts have no network in common; give each its address in `placement` ({has})")
    targets = sorted({(index, interface.address) for plan in plans for index, interface in enumerate(plan)})
    wanted = [[target for target in targets if target[0] != index] for index in range(len(hosts))]
    answers = test_connections(wanted)
    faults = [dict(zip(tried, answer, strict=True)) for tried, answer in zip(wanted, answers, strict=True)]

    def problems(plan: Sequence[Interface]) -> list[str]:
        return [
            f"{hosts[caller].name}: it cannot connect to {hosts[called].name} at {plan[called].address}: {why}; "
            "the ranks need every port open between hosts"
            for caller, called in itertools.permutations(range(len(hosts)), 2)
            if (why := faults[caller][called, plan[called].address])
        ]

    for plan in plans:
        if not problems(plan):
            return plan
    raise Refusal(*problems(plans[0]))


def _ports(hosts: Sequence[Host], envs: Sequence[Mapping[str, str]]) -> list[list[RdmaPort]]:
    """Choose each host's RDMA ports. A cable that shows as two devices has its full speed only if both are named.

    A twin with no IPv4 address has only a link-local GID, which reaches only a twin of the same kind.
    """
    cabled = [_cabled_ports(host, hosts) for host in hosts]
    twins = [_twins(host, ports, env.get(GID_INDEX, "")) for host, ports, env in zip(hosts, cabled, envs, strict=True)]
    if len({len(ports) for ports in twins}) > 1:
        return cabled
    return [[*ports, *more] for ports, more in zip(cabled, twins, strict=True)]


def _twins(host: Host, cabled: Sequence[RdmaPort], gid_index: str) -> list[RdmaPort]:
    sockets = {port.socket for port in cabled if port.socket}
    addressed = {interface.name for interface in host.usable}
    twins = [port for port in host.rdma if port.socket in sockets and port not in cabled]
    twins = [port for port in twins if port.gids and addressed.isdisjoint(port.interfaces)]
    return [port for port in twins if gid_index in port.gids or not gid_index.isdecimal()]


def _cabled_ports(host: Host, hosts: Sequence[Host]) -> list[RdmaPort]:
    """Return the ports that lead to another of the hosts. NCCL would also try one that leads elsewhere, and hang."""

    def networks(owner: Host, port: RdmaPort) -> set[str]:
        if not port.is_ethernet:
            return {"ib"}
        return {interface.network for interface in owner.usable if interface.name in port.interfaces}

    theirs: set[str] = set()
    for other in hosts:
        if other is not host:
            theirs.update(*(networks(other, port) for port in other.rdma))
    return [port for port in host.rdma if networks(host, port) & theirs]


def _listed(interfaces: Sequence[Interface]) -> str:
    return ", ".join(f"{interface.address} on {interface.name}" for interface in interfaces) or "only loopback"
