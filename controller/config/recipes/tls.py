"""A recipe's certificate flags, as `gateway.tls`."""

import os

from tidegate.controller.config.recipes import docker
from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.flags import Setting
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.errors import Refusal

_CANNOT = {
    " client certificates": "the gateway does not ask clients for certificates; use keys, or a proxy in front of it",
    " key password": "the gateway reads no encrypted key; decrypt it with `openssl pkey`, and drop this flag",
    " ciphers": "the gateway has Python's default ciphers; drop this flag, or put a proxy in front of it",
}


def tls_of(head: NodeLaunch, findings: Findings) -> dict[str, str] | None:
    settings = head.flags.settings
    for meaning, reason in _CANNOT.items():
        if (setting := settings.get(meaning)) and setting.value != "0":
            raise Refusal(f"{setting.flag.place}: {setting.flag} cannot be honoured: {reason}")
    certificate, key = settings.get("gateway.tls certificate"), settings.get("gateway.tls key")
    if certificate is None:
        if key:
            raise Refusal(f"{key.flag.place}: {key.flag} needs --ssl-certfile")
        return None
    files = {"cert_file": certificate, "key_file": key or certificate}  # one file may contain both
    paths = {name: _on_host(setting, head.launch) for name, setting in files.items()}
    if missing := [path for path in dict.fromkeys(paths.values()) if not os.path.isfile(path)]:  # noqa: PTH113
        findings.note(f"the machine that runs `serve` needs {' and '.join(missing)}, which this one lacks")
    return paths


def _on_host(setting: Setting, launch: Launch) -> str:
    path = os.path.normpath(os.path.join(launch.folder, setting.text))  # noqa: PTH118
    if (on_host := docker.on_host(path, launch.container)) is None:
        raise Refusal(
            f"{setting.flag.place}: {setting.flag}: {path} is only in the container, and the gateway runs outside it; "
            "copy the file to the host and mount it"
        )
    return on_host
