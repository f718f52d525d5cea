"""The first host's copies of the gateway's keys and certificate, which may change while it serves."""

import contextlib
import copy
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tidegate.controller.processes import presence
from tidegate.controller.processes.hosts.orders import Orders, run_folder
from tidegate.controller.processes.service import record

MAX_BYTES = 1 << 20


def places(document: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the section and the key of each such file that the config names."""
    gateway = document.get("gateway") or {}
    tls = gateway.get("tls") or {}
    for section, key in ((gateway, "api_keys_file"), (tls, "cert_file"), (tls, "key_file")):
        if section.get(key):
            yield section, key


def originals(document: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    """Return the files on the operator's machine, by the name of each one's copy within the run folder."""
    paths = (str(section[key]).strip() for section, key in places(document))
    return {_name(path, folder): folder / os.path.expanduser(path) for path in paths}  # noqa: PTH111


def read(files: Mapping[str, Path]) -> dict[str, bytes]:
    """A file that cannot be read just now is left out, so that its last copy stays."""
    contents = {}
    for name, path in files.items():
        with contextlib.suppress(OSError), path.open("rb") as file:
            contents[name] = file.read(MAX_BYTES + 1)  # the controller refuses one that is too large
    return contents


def pointed(document: dict[str, Any], folder: Path, host_folder: str) -> dict[str, Any]:
    """Return the document with the copies' paths."""
    document = copy.deepcopy(document)
    for section, key in places(document):
        section[key] = f"{host_folder}/{_name(str(section[key]).strip(), folder)}"
    return document


def write(host_folder: Path, contents: Mapping[str, bytes]) -> None:
    """Replace each copy in one step, since the controller may be reading it."""
    for name, content in contents.items():
        path = host_folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f".{os.getpid()}.part")
        part.touch(mode=0o600)
        part.write_bytes(content)
        part.replace(path)


def renew(name: str, contents: Mapping[str, bytes]) -> None:
    """On the first host: put new contents in force for that deployment, also for after a reboot."""
    write(run_folder(name), contents)
    record.keep_files(name, contents)


def refresh(document: dict[str, Any], folder: Path, sent: Mapping[str, bytes], orders: Orders) -> dict[str, Any]:
    """On the first host, for an apply: keep the files that came with the document, and point it to them.

    Any that did not come is a path on this host.
    """
    if not orders.copies_gateway_files:
        return document
    document = copy.deepcopy(document)
    host_folder = run_folder(orders.name)
    for section, key in places(document):
        path = str(section[key]).strip()
        if path in sent:
            renew(orders.name, {_name(path, folder): sent[path]})
            section[key] = str(host_folder / _name(path, folder))
    return document


def announce(admin: str, files: Mapping[str, Path]) -> None:
    """For an apply: have the `serve --hosts` on this machine watch these files too, if there is one."""
    if files and presence.is_shown(admin):
        paths = {name: str(path) for name, path in (announced(admin) | dict(files)).items()}
        write(_list_file(admin).parent, {_list_file(admin).name: json.dumps(paths).encode()})


def announced(admin: str) -> dict[str, Path]:
    try:
        return {name: Path(path) for name, path in json.loads(_list_file(admin).read_bytes()).items()}
    except OSError:
        return {}


def forget_announced(admin: str) -> None:
    with contextlib.suppress(OSError):
        _list_file(admin).unlink()


def _list_file(admin: str) -> Path:
    """The list lies on the operator's machine, so that no host can choose which of its files are sent."""
    return Path.home() / f".cache/tidegate/watched-{admin.rpartition(':')[2]}.json"


def _name(path: str, folder: Path) -> str:
    """The name depends on the path as the config has it, since `~` differs between the machines."""
    digest = hashlib.sha256(os.fsencode(path if path.startswith("~") else folder / path)).hexdigest()[:12]
    return f"files/{digest}/{Path(path).name}"
