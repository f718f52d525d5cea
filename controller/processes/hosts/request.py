"""What the operator asks of the hosts: their names, the config as it must be on them, and the files that it needs."""

import base64
import copy
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidegate.controller.config import references
from tidegate.controller.config.documents import read_file
from tidegate.controller.config.entries import has_models
from tidegate.controller.config.loading import load_config, parse_config
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.config.schema import Config, Placement, locate
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import ports
from tidegate.controller.processes.hosts import homes
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.processes.hosts.survey import Questions
from tidegate.workers.runtimes.run_args import read_args

_DESTINATION = re.compile(r"(ssh://)?(\w[\w.+@-]*@)?[\w\[][\w.:%\[\]+-]*", re.ASCII)


@dataclass(frozen=True)
class Request:
    hosts: Sequence[str]
    config: Config
    document: dict[str, Any]
    folder: Path
    problems: Sequence[str]  # those that show without the hosts
    assigned_ports: dict[str, int] = field(default_factory=dict)  # by key, once the first host has answered

    @property
    def placements(self) -> list[Placement]:
        return self.config.placement or [Placement()] * len(self.hosts)

    @property
    def env(self) -> dict[str, str]:
        """Return the operator's variables for all nodes."""
        container = self.config.container
        return (read_args(container.args, self.folder).variables if container else {}) | self.config.env

    @property
    def pythons(self) -> list[str]:
        """Return the interpreters that may have the engine, the best first."""
        if self.config.container:
            return []
        if python := self.config.python:
            return [self._on_hosts(python) if "/" in python else python]
        if importlib.util.find_spec(self.config.engine):
            return [sys.executable, "python3"]
        return ["python3"]

    def questions(self, index: int) -> Questions:
        config = self.config
        container = config.container
        env = config.env | self.placements[index].env
        listeners = ports.stated(config) if index == 0 else {}
        return Questions(
            name=config.deployment_name,
            home=str(Path.home()),
            engine=config.engine,
            pythons=self.pythons,
            env={name: env[name] for name in env.keys() & {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}},
            image=container.image if container else None,
            env_files=read_args(container.args, self.folder).values("--env-file") if container else [],
            runtimes=[container.runtime] if container and container.runtime else ["docker", "podman"],
            model_folder=self._model_folder(),
            state_folder=self._on_hosts(config.state_dir) if config.state_dir else None,
            listeners={key: (address.host, address.port) for key, address in listeners.items()},
            names=[node.address for node in self.placements if node.address],
        )

    def with_files(self, run_folder: str) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the document, pointing to copies of this machine's files in that folder, and their contents."""
        document = copy.deepcopy(self.document)
        files: dict[str, str] = {}
        admin = document.get("admin") or {}
        places = [(adapter, "file") for adapter in document.get("adapters") or ()]
        places += [(admin, "token_file"), (admin.get("tls") or {}, "cert_file"), (admin.get("tls") or {}, "key_file")]
        paths = [(section, key, str(section[key]).strip()) for section, key in places if section.get(key)]
        for section, key, path in paths:
            name = f"files/{len(files)}/{Path(path).name}"
            files[name] = base64.b64encode(read_file(locate(path, self.folder), key)).decode()
            section[key] = f"{run_folder}/{name}"
        return document, files

    def digest(self) -> str:
        return hashlib.sha256(repr((self.config, self.with_files("")[1])).encode()).hexdigest()

    def _model_folder(self) -> str | None:
        """Return None for a model on the hub, and for one that may be in the image."""
        model = self.config.model
        if container := self.config.container:
            mount = read_args(container.args, self.folder).on_host(model) if model.startswith("/") else None
            if mount is None:
                return None
            home = str(Path.home())
            typed = " ".join(container.args)
            return homes.moved(str(mount), home, "~") if "~" in typed and home not in typed else str(mount)
        is_folder = model.startswith(("/", ".", "~")) or os.path.isdir(self.folder / model)  # noqa: PTH112
        return self._on_hosts(model) if is_folder else None

    def _on_hosts(self, path: str) -> str:
        """Each host has its own `~`."""
        return path if path.startswith("~") else str(self.folder / path)


def read_request(source: Source, hosts_option: str, note: Callable[[str], None]) -> Request:
    hosts = parse_hosts(hosts_option)
    config, folder, document = load_config(source, note)
    require_one_model(document)
    document = spread(config, document, len(hosts))
    try:
        problems = examine_document(document, folder).problems
    except Refusal as refusal:
        problems = refusal.problems
    # These two need be only on the hosts.
    local_problems = [problem for problem in problems if not problem.startswith(("model: ", "python: "))]
    return Request(hosts, parse_config(document), document, folder, local_problems)


def require_one_model(document: dict[str, Any]) -> None:
    if has_models(document):
        raise Refusal("--hosts serves one `model`; for `models` on several hosts, start Ray there and set RAY_ADDRESS")


def parse_hosts(option: str) -> list[str]:
    hosts = [host.strip() for host in option.split(",")]
    for index, host in enumerate(hosts):
        if not _DESTINATION.fullmatch(host):
            raise Refusal(f"--hosts: {host!r} is not a host; give names as `ssh` takes them, such as a,user@192.0.2.2")
        if host in hosts[:index]:
            raise Refusal(f"--hosts: {host} is listed twice")
    return hosts


def fit_to_hosts(document: dict[str, Any], folder: str, orders: Orders) -> tuple[dict[str, Any], str]:
    """Return a spread document and its folder, with what was found on the hosts. The operator's own values win."""
    config = parse_config(document)
    home = orders.foreign_home
    rest = list(config.placement or [Placement()] * len(orders.addresses))
    named = [_take(rest, address) for address in orders.stated_addresses]
    stated = [node or rest.pop(0) for node in named]
    shared = (read_args(config.container.args, Path(folder)).variables if config.container else {}) | config.env
    nodes: list[dict[str, Any]] = []
    for address, host_env, placement in zip(orders.addresses, orders.found_env, stated, strict=True):
        env = {name: value for name, value in host_env.items() if name not in shared}
        nodes.append({"address": address, "env": env | placement.env})
    document = document | {"placement": nodes}
    if not (config.python or config.container) and config.engine in orders.found_pythons:
        document["python"] = orders.found_pythons[config.engine]
    if home:
        document |= homes.moved_keys(parse_config(document), home)
        for node, host_home in zip(nodes, orders.homes, strict=True):
            node["env"] |= homes.moved_env(homes.host_env(config, config.env | node["env"]), home, host_home)
        folder = homes.moved(folder, home, orders.homes[0])
    for node in nodes:
        node["env"] = {name: references.escape(value) for name, value in node["env"].items()}
    return document, folder


def _take(nodes: list[Placement], address: str | None) -> Placement | None:
    for index, node in enumerate(nodes):
        if address and node.address == address:
            return nodes.pop(index)
    return None


def admin_by_names(config: Config) -> list[str]:
    """Return what stays of the `admin` section when its files are copied to a host."""
    admin = config.admin
    files = [admin.token_file]
    if admin.tls:
        files += [admin.tls.cert_file, admin.tls.key_file]
    return [str(admin.listen), *(Path(file or "").name for file in files)]


def spread(config: Config, document: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the document with a node for each host, or with the hosts divided among its replicas.

    A config that states no count of nodes takes any that divides its ranks.
    """
    named = f"--hosts names {count} {'hosts' if count > 1 else 'host'}"
    nodes = max(1, count // config.replicas)
    if "nodes" in config.parallel.model_fields_set:
        nodes = config.parallel.nodes
        if count % nodes or (count > nodes and not config.is_replicated):
            raise Refusal(f"{named}, and parallel.nodes is {nodes}")
    elif count > config.replicas and count % config.replicas:
        raise Refusal(f"{named}, which {config.replicas} replicas cannot share evenly; set parallel.nodes")
    if config.placement and len(config.placement) != count:
        raise Refusal(f"{named}, and placement lists {len(config.placement)}")
    ranks = config.layout.world_size
    if ranks % nodes:
        noun = "ranks" if ranks > 1 else "rank"
        among = "them" if nodes == count else f"{nodes} of them"
        raise Refusal(f"{named}, and the layout's {ranks} {noun} cannot be shared evenly among {among}")
    return document | {"parallel": (document.get("parallel") or {}) | {"nodes": nodes}}
