"""One command for each node, as one deployment."""

import contextlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tidegate.controller.config import units
from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.flags import Flags
from tidegate.controller.config.recipes.text import gap_in
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES

_OF_THE_SERVER = ("model", "parallel.tp", "parallel.dcp", "parallel.pp", "parallel.dp", "parallel.nodes")
_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class NodeLaunch:
    launch: Launch
    flags: Flags
    env: dict[str, str]

    @property
    def rank(self) -> tuple[int, ...]:
        """What orders the nodes. All zeros for the first."""
        numbers = [own or "" for own in self.values(" rank", " first replica")]
        return *(int(own) if own.isdecimal() and len(own) < 9 else 0 for own in numbers), self.is_headless

    @property
    def is_headless(self) -> bool:
        return " headless" in self.flags.settings

    def number(self, meaning: str) -> int | None:
        return own.number(self.launch.engine) if (own := self.flags.settings.get(meaning)) else None

    def values(self, *meanings: str) -> list[str | None]:
        return [own.value if (own := self.flags.settings.get(meaning)) else None for meaning in meanings]


def by_rank(found: Sequence[NodeLaunch], findings: Findings) -> list[NodeLaunch]:
    nodes: dict[tuple[int, ...], NodeLaunch] = {}
    for node in found:
        first, twin = found[0], nodes.setdefault(node.rank, node)
        is_one_server = (node.launch.engine, node.values(*_OF_THE_SERVER)) == (
            first.launch.engine,
            first.values(*_OF_THE_SERVER),
        )
        if not is_one_server or (twin.launch.words, twin.env) != (node.launch.words, node.env):
            other = twin if is_one_server else first
            services = " or ".join(f"--service {name}" for name in findings.choices)
            raise Refusal(
                f"{node.launch.place}: this starts another server than {other.launch.place}, and a config is for "
                f"one; {f'choose with {services}' if services else 'keep the one that you want'}"
            )
    head, *others = (nodes[rank] for rank in sorted(nodes))
    for node in others:
        differing = [own[0].partition("=")[0] for own in node.flags.kept if own not in head.flags.kept]
        for meaning, own in node.flags.settings.items():
            if not meaning.startswith((" ", "listen")) and [own.value] != head.values(meaning):
                differing.append(own.flag)
        if _setup(node.launch) != _setup(head.launch):
            differing.append("the container, its setup or the interpreter")
        if differing:
            findings.note(
                f"{node.launch.place}: all nodes run what {head.launch.place} says; this one differs in "
                + ", ".join(differing)
            )
    return _machines(head, others, findings)


def _machines(head: NodeLaunch, others: list[NodeLaunch], findings: Findings) -> list[NodeLaunch]:
    """With vLLM's data parallelism, a command need not be a node with ranks of its own."""
    settings = head.flags.settings
    if not others or "parallel.dp" not in settings or "parallel.nodes" in settings:
        return [head, *others]
    if head.values(" replicas here") == ["0"]:
        findings.note(f"{head.launch.place}: this command runs no replica; the first node that does gets the endpoint")
        settings = {meaning: own for meaning, own in settings.items() if meaning not in (" head", " replicas here")}
        return [replace(head, env=others[0].env, flags=Flags(settings, head.flags.kept)), *others[1:]]
    if any(node.values(" head")[0] not in (None, "127.0.0.1", "localhost") for node in (head, *others)):
        return [head, *others]
    findings.note("the replicas meet on loopback, so their commands became one node")
    gpus = ",".join(node.env[_GPUS] for node in (head, *others) if _GPUS in node.env)
    settings.pop(" replicas here", None)
    return [replace(head, env=head.env | ({_GPUS: gpus} if gpus else {}))]


def place(nodes: Sequence[NodeLaunch], count: int, findings: Findings) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """The variables that all nodes share, and `placement`."""
    head, variable = nodes[0], ENGINES[nodes[0].launch.engine].address_variable
    if len(nodes) > count:
        raise Refusal(f"{nodes[count].launch.place}: this is a command for one more node than the launch has")
    if count == 1:
        return head.env, []
    shared = {name: text for name, text in head.env.items() if all(own.env.get(name) == text for own in nodes)}
    shared.pop(variable, None)
    envs = [{name: text for name, text in node.env.items() if name not in shared} for node in nodes]
    addresses = [_address(env.pop(variable, "")) for env in envs]
    if len(nodes) < count or len(set(addresses)) < len(nodes):  # they cannot be told apart, but for the first
        addresses = [addresses[0] if not any(head.rank) else None]
    if len(nodes) < count:
        if len(nodes) > 1 or head.values(" rank") != [None]:
            findings.note(f"the recipe has commands for {len(nodes)} of {count} nodes; the others run the first one")
        envs = [*envs, *[envs[0]] * (count - len(nodes))]
    addresses[0] = addresses[0] or _address(head.values(" head")[0] or "")
    placement = [
        {**({"address": address} if address else {}), **({"env": dict(env)} if env else {})}
        for address, env in zip([*addresses, *[None] * count], envs, strict=False)
    ]
    if any(placement):
        findings.remark("the nodes' addresses, and the variables that differ between them, became `placement`")
    return shared, placement if any(placement) else []


def _setup(launch: Launch) -> object:
    programs = [program.name for step in launch.steps for program in step.programs]
    return launch.python, launch.container and (launch.container.image, launch.container.options, programs)


def _address(text: str) -> str | None:
    """Of a certain machine."""
    try:
        host = units.parse_address(text).host if text.count(":") == 1 or "]:" in text else units.parse_host(text)
    except ValueError:
        return None
    with contextlib.suppress(ValueError):
        if (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified:
            return None
    return None if host == "localhost" or gap_in(text, "") else host
