"""The address at which a recipe's clients find the engine."""

from typing import Any

from tidegate.controller.config import units
from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.config.recipes.text import known
from tidegate.controller.config.schema import Admin, Metrics
from tidegate.controller.errors import Refusal
from tidegate.workers.spec import Address

_EVERYWHERE = "0.0.0.0"
_LOOPBACK = "127.0.0.1"
_DEFAULTS = {"vllm": Address(_EVERYWHERE, 8000), "sglang": Address(_LOOPBACK, 30000)}
_ASIDE = 10


def listeners(head: NodeLaunch, findings: Findings) -> dict[str, Any]:
    """Return `listen`, and any other port of Tidegate's that has to make way for it."""
    address = _endpoint(head, findings)
    keys: dict[str, Any] = {"listen": str(address)}
    for key, usual in (("admin", Admin().listen), ("metrics", Metrics().listen)):
        if usual.port == address.port:
            keys[key] = {"listen": str(Address(usual.host, usual.port + _ASIDE))}
            findings.note(f"the endpoint has port {usual.port}, so {key}.listen moves to {keys[key]['listen']}")
    return keys


def _endpoint(head: NodeLaunch, findings: Findings) -> Address:
    settings = head.flags.settings
    launch = head.launch
    default = _DEFAULTS[launch.engine]
    host = (settings["listen host"].text or _EVERYWHERE) if "listen host" in settings else default.host
    port = settings["listen port"].text if "listen port" in settings else str(default.port)
    for name, value in (("host", host), ("port", port)):
        if f"listen {name}" not in settings:
            findings.remark(f"no --{name} is given, so {launch.engine}'s own default counts: {value}")
    if launch.container and not launch.container.on_host_network:
        host, port = _published(launch.container.ports, port, findings)
    if " socket" in settings:
        host = _LOOPBACK
        findings.note("the recipe serves on a Unix socket, which Tidegate cannot, so the endpoint listens on loopback")
    try:
        return units.parse_address(f"[{host.strip('[]')}]:{port}")
    except ValueError as error:
        place = settings["listen port"].flag.place if "listen port" in settings else launch.place
        raise Refusal(f"{place}: {str(error).replace(f'[{host}]', host)}") from None


def _published(mappings: tuple[str, ...], port: str, findings: Findings) -> tuple[str, str]:
    for mapping in mappings:
        outer, _, inner = known(mapping, "a published port").removesuffix("/tcp").rpartition(":")
        host, _, published = outer.rpartition(":")
        first, _, last = inner.partition("-")
        start = published.partition("-")[0] or first
        are_numbers = all(text.isdecimal() and len(text) < 6 for text in (first, last or first, start, port))
        if are_numbers and int(first) <= int(port) <= int(last or first):
            findings.remark(f"the published port ({mapping}) became `listen`: the container uses the host's network")
            return host or _EVERYWHERE, str(int(start) + int(port) - int(first))
    findings.note(f"the container does not publish port {port}, so the endpoint listens only on loopback")
    return _LOOPBACK, port
