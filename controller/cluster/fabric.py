"""Choose each host's address, interface and RDMA devices. Pure, but for the trial connections that it asks for."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tidegate.controller.config.schema import Placement
from tidegate.controller.errors import Refusal
from tidegate.workers.node.interfaces import GID_INDEX, GLOO, HCA, NCCL, Interface, RdmaPort

LOOPBACK = "127.0.0.1"
MAX_PLANS = 8

# Takes, for each host, the other hosts and their addresses that it is to try. Gives, for each of those, why it failed.
Trial = Callable[[Sequence[Sequence[tuple[int, str]]]], Sequence[Sequence[str | None]]]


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
        return next((own for own in self.usable if own.address == address), None)

    @property
    def usable(self) -> list[Interface]:
        return [own for own in self.interfaces if own.is_up and not own.address.startswith("127.")]


@dataclass(frozen=True)
class Wiring:
    address: str
    env: dict[str, str]  # the node's own
    description: str
    stated: Placement  # the operator's entry for it


def wire(
    hosts: Sequence[Host], placements: Sequence[Placement], env: Mapping[str, str], address_variable: str, trial: Trial
) -> list[Wiring]:
    if len(hosts) == 1:
        return [
            Wiring(
                LOOPBACK, placements[0].env, "it is the only host, so Ray and the ranks stay on loopback", placements[0]
            )
        ]
    placements = _in_hosts_order(hosts, placements)
    envs = [{**host.settings, **env, **node.env} for host, node in zip(hosts, placements, strict=True)]
    if problems := [
        f"{host.name}: {problem}; it has {_listed(host.usable)}"
        for host, own in zip(hosts, envs, strict=True)
        for problem in _misfits(host, own, address_variable)
    ]:
        raise Refusal(*problems)
    choices = [_choices(*own, address_variable) for own in zip(hosts, placements, envs, strict=True)]
    plan, wiring = _first_that_connects(hosts, _plans(hosts, choices), trial), []
    for host, node, stated, interface, ports in zip(hosts, placements, envs, plan, _ports(hosts, envs), strict=True):
        chosen = {GLOO: interface.name, NCCL: f"={interface.name}"}  # without `=`, NCCL takes it as a prefix
        if ports:
            chosen[HCA] = "=" + ",".join(map(str, ports))
        added = {name: value for name, value in chosen.items() if name not in stated}
        said = [f"{interface.address} on {interface.name}"]
        if node.address and not host.interface_at(node.address):
            said[0] += f", in place of placement's {node.address}, which it does not have"
        said += [f"{name}={stated[name]} (yours)" for name in (GLOO, NCCL, HCA) if name in stated]
        said += [f"{name}={value}" for name, value in added.items()]
        if HCA not in chosen | stated:
            said.append("NCCL chooses the RDMA devices" if host.rdma else "no active RDMA device")
        kept = {name: stated[name] for name in host.settings}  # a container would not see them
        wiring.append(Wiring(interface.address, kept | node.env | added, "; ".join(said), node))
    return wiring


def _in_hosts_order(hosts: Sequence[Host], placements: Sequence[Placement]) -> list[Placement]:
    """An entry's `env` is for the machine at its address, wherever that stands in `--hosts`."""
    owned = [
        next((at for at, node in enumerate(placements) if host.interface_at(node.address)), None) for host in hosts
    ]
    owned = [None if at in owned[:index] else at for index, at in enumerate(owned)]
    rest = (at for at in range(len(placements)) if at not in owned)
    return [placements[next(rest) if at is None else at] for at in owned]


def _misfits(host: Host, env: Mapping[str, str], address_variable: str) -> Iterator[str]:
    if not host.usable:
        yield "no interface is up with an IPv4 address"
    if (address := env.get(address_variable)) and address[0].isdigit() and not host.interface_at(address):
        yield f"{address_variable} is {address}, which is not its address"
    for name in (GLOO, NCCL):
        if env.get(name) and not _named(host, name, env[name]):
            yield f"{name} is {env[name]}, and no such interface is up there with an IPv4 address"


def _named(host: Host, variable: str, value: str) -> list[Interface]:
    """Gloo takes a list of names. NCCL takes prefixes, or names after `=`, and all others after `^`."""
    negated, rest = value.startswith("^"), value.removeprefix("^")
    exact, words = variable == GLOO or rest.startswith("="), tuple(filter(None, rest.removeprefix("=").split(",")))
    return [own for own in host.usable if (own.name in words if exact else own.name.startswith(words)) != negated]


def _choices(host: Host, node: Placement, env: Mapping[str, str], address_variable: str) -> list[Interface]:
    """What the operator's values leave open."""
    if stated := host.interface_at(node.address) or host.interface_at(env.get(address_variable)):
        return [stated]
    return next((_named(host, name, env[name]) for name in (GLOO, NCCL) if env.get(name)), host.usable)


def _plans(hosts: Sequence[Host], choices: Sequence[Sequence[Interface]]) -> list[tuple[Interface, ...]]:
    """An interface for each host, the best plan first. A bridge such as Docker's has one address on all, and is out."""

    def merit(plan: Sequence[Interface]) -> tuple[bool, bool, int, int]:
        pairs = list(zip(hosts, plan, strict=True))
        return (
            len({own.network for own in plan}) == 1,
            all(any(own.name in port.interfaces for port in host.rdma) for host, own in pairs),
            min(own.speed_mbps for own in plan),
            sum(own.address == host.reached_at for host, own in pairs),
        )

    # A host that is not on a network, or not by choice, may have a route to it.
    routed = [
        max(own, key=lambda one: one.address == host.reached_at) for host, own in zip(hosts, choices, strict=True)
    ]
    plans = [tuple(routed)]
    for network in dict.fromkeys(one.network for own in choices for one in own):
        on_it = [next((one for one in own if one.network == network), None) for own in choices]
        if sum(map(bool, on_it)) > 1:
            plans.append(tuple(one or other for one, other in zip(on_it, routed, strict=True)))
    distinct = [plan for plan in dict.fromkeys(plans) if len({own.address for own in plan}) == len(hosts)]
    return sorted(distinct, key=merit, reverse=True)[:MAX_PLANS]


def _first_that_connects(
    hosts: Sequence[Host], plans: Sequence[Sequence[Interface]], trial: Trial
) -> Sequence[Interface]:
    if not plans:
        has = "; ".join(f"{host.name} has {_listed(host.usable)}" for host in hosts)
        raise Refusal(f"the hosts have no network in common; give each its address in `placement` ({has})")
    targets = sorted({(index, own.address) for plan in plans for index, own in enumerate(plan)})
    wanted = [[target for target in targets if target[0] != index] for index in range(len(hosts))]
    faults = [dict(zip(own, found, strict=True)) for own, found in zip(wanted, trial(wanted), strict=True)]

    def problems(plan: Sequence[Interface]) -> list[str]:
        return [
            f"{hosts[caller].name}: it cannot connect to {hosts[called].name} at {plan[called].address}: {why}; "
            "the ranks need every port open between hosts"
            for caller, called in itertools.permutations(range(len(hosts)), 2)
            if (why := faults[caller][called, plan[called].address])
        ]

    if found := next((plan for plan in plans if not problems(plan)), None):
        return found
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
    sockets, addressed = {port.socket for port in cabled if port.socket}, {link.name for link in host.usable}
    twins = [port for port in host.rdma if port.socket in sockets and port not in cabled]
    twins = [port for port in twins if port.gids and addressed.isdisjoint(port.interfaces)]
    return [port for port in twins if gid_index in port.gids or not gid_index.isdecimal()]


def _cabled_ports(host: Host, hosts: Sequence[Host]) -> list[RdmaPort]:
    """Those that lead to another of the hosts. NCCL would also try one that is cabled to something else, and hang."""

    def networks(owner: Host, port: RdmaPort) -> set[str]:
        return {own.network for own in owner.usable if own.name in port.interfaces} if port.is_ethernet else {"ib"}

    theirs = {one for other in hosts if other is not host for port in other.rdma for one in networks(other, port)}
    return [port for port in host.rdma if networks(host, port) & theirs]


def _listed(interfaces: Sequence[Interface]) -> str:
    return ", ".join(f"{own.address} on {own.name}" for own in interfaces) or "only loopback"
