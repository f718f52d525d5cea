"""One command for each node, as one deployment."""

import contextlib
import ipaddress
import itertools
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
        """Return what orders the nodes, which is all zeros for the first."""
        texts = [text or "" for text in self.values(" rank", " first dp rank")]
        numbers = [int(text) if text.isdecimal() and len(text) < 9 else 0 for text in texts]
        return *numbers, self.is_headless

    @property
    def is_headless(self) -> bool:
        return " headless" in self.flags.settings

    def number(self, meaning: str) -> int | None:
        setting = self.flags.settings.get(meaning)
        return setting.number(self.launch.engine) if setting else None

    def values(self, *meanings: str) -> list[str | None]:
        settings = self.flags.settings
        return [settings[meaning].value if meaning in settings else None for meaning in meanings]


def by_rank(launches: Sequence[NodeLaunch], findings: Findings) -> list[NodeLaunch]:
    nodes: dict[tuple[int, ...], NodeLaunch] = {}
    for node in launches:
        first = launches[0]
        twin = nodes.setdefault(node.rank, node)
        is_same_engine = node.launch.engine == first.launch.engine
        is_one_server = is_same_engine and node.values(*_OF_THE_SERVER) == first.values(*_OF_THE_SERVER)
        if not is_one_server or (twin.launch.words, twin.env) != (node.launch.words, node.env):
            other = twin if is_one_server else first
            services = " or ".join(f"--service {name}" for name in findings.choices)
            raise Refusal(
                f"{node.launch.place}: this starts another server than {other.launch.place}, and a config is for "
                f"one; {f'choose with {services}' if services else 'keep the one that you want'}"
            )
    head, *others = (nodes[rank] for rank in sorted(nodes))
    for node in others:
        differing = [group[0].partition("=")[0] for group in node.flags.kept if group not in head.flags.kept]
        for meaning, setting in node.flags.settings.items():
            if not meaning.startswith((" ", "listen")) and [setting.value] != head.values(meaning):
                differing.append(setting.flag)
        if _setup(node.launch) != _setup(head.launch):
            differing.append("the container, its setup or the interpreter")
        if differing:
            findings.note(
                f"{node.launch.place}: all nodes run what {head.launch.place} says; this one differs in "
                + ", ".join(differing)
            )
    return _machines(head, others, findings)


def _machines(head: NodeLaunch, others: list[NodeLaunch], findings: Findings) -> list[NodeLaunch]:
    """Return a launch for each node. With vLLM's data parallelism, a command need not have ranks of its own."""
    settings = head.flags.settings
    if not others or "parallel.dp" not in settings or "parallel.nodes" in settings:
        return [head, *others]
    if head.values(" dp ranks here") == ["0"]:
        findings.note(f"{head.launch.place}: this command runs no rank; the first node that does gets the endpoint")
        settings = {
            meaning: setting for meaning, setting in settings.items() if meaning not in (" head", " dp ranks here")
        }
        return [replace(head, env=others[0].env, flags=Flags(settings, head.flags.kept)), *others[1:]]
    if any(node.values(" head")[0] not in (None, "127.0.0.1", "localhost") for node in (head, *others)):
        return [head, *others]
    findings.note("the data-parallel groups meet on loopback, so their commands became one node")
    gpus = ",".join(node.env[_GPUS] for node in (head, *others) if _GPUS in node.env)
    settings.pop(" dp ranks here", None)
    return [replace(head, env=head.env | {_GPUS: gpus})] if gpus else [head]


def place(nodes: Sequence[NodeLaunch], count: int, findings: Findings) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Return the variables that all nodes share, and `placement`."""
    head = nodes[0]
    variable = ENGINES[head.launch.engine].address_variable
    if len(nodes) > count:
        raise Refusal(f"{nodes[count].launch.place}: this is a command for one more node than the launch has")
    if count == 1:
        return head.env, []
    shared = {name: text for name, text in head.env.items() if all(node.env.get(name) == text for node in nodes)}
    shared.pop(variable, None)
    envs = [{name: text for name, text in node.env.items() if name not in shared} for node in nodes]
    addresses = [_address(env.pop(variable, "")) for env in envs]
    if len(nodes) < count or len(set(addresses)) < len(nodes):  # they cannot be told apart, but for the first
        addresses = [addresses[0] if not any(head.rank) else None]
    if len(nodes) < count:
        if len(nodes) > 1 or head.values(" rank") != [None]:
            findings.note(f"the recipe has commands for {len(nodes)} of {count} nodes; the others run the first one")
        envs += [envs[0]] * (count - len(nodes))
    addresses[0] = addresses[0] or _address(head.values(" head")[0] or "")
    placement = []
    for address, env in itertools.zip_longest(addresses, envs):
        entry: dict[str, Any] = {"address": address} if address else {}
        if env:
            entry["env"] = dict(env)
        placement.append(entry)
    if any(placement):
        findings.remark("the nodes' addresses, and the variables that differ between them, became `placement`")
    return shared, placement if any(placement) else []


def _setup(launch: Launch) -> object:
    programs = [program.name for step in launch.steps for program in step.programs]
    return launch.python, launch.container and (launch.container.image, launch.container.options, programs)


def _address(text: str) -> str | None:
    """Return the host, unless it names no certain machine."""
    try:
        host = units.parse_address(text).host if text.count(":") == 1 or "]:" in text else units.parse_host(text)
    except ValueError:
        return None
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if address.is_loopback or address.is_unspecified:
            return None
    return None if host == "localhost" or gap_in(text, "") else host
