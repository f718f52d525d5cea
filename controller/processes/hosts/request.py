"""What the operator asks of the hosts: their names, the config as it must be on them, and the files that it needs."""

import base64
import copy
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidegate.controller.config.documents import read_file
from tidegate.controller.config.loading import load_config, parse_config, parse_entries
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.config.schema import Config, Placement, locate
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import ports
from tidegate.controller.processes.hosts import homes
from tidegate.controller.processes.hosts.fitting import spread, stated_env
from tidegate.controller.processes.hosts.survey import Needs, Questions
from tidegate.workers.runtimes.run_args import read_args

_DESTINATION = re.compile(r"(ssh://)?(\w[\w.+@-]*@)?[\w\[][\w.:%\[\]+-]*", re.ASCII)
_ONLY_ON_THE_HOSTS = re.compile(r"(models\[.*?\]\.)?(model|python): ")


@dataclass(frozen=True)
class Request:
    hosts: Sequence[str]
    config: Config
    document: dict[str, Any]
    folder: Path
    problems: Sequence[str]  # those that show without the hosts
    assigned_ports: dict[str, int] = field(default_factory=dict)  # by key, once the first host has answered

    @functools.cached_property
    def models(self) -> dict[str, Config]:
        """Return the configs that engines are launched from, by their names. A sole `model` has an empty one."""
        return {listing.name: config for listing, config in parse_entries(self.document)} or {"": self.config}

    @property
    def placements(self) -> list[Placement]:
        return self.config.placement or [Placement()] * len(self.hosts)

    @property
    def env(self) -> dict[str, str]:
        """Return the operator's variables for all nodes of all models."""
        first, *others = (stated_env(config, self.folder).items() for config in self.models.values())
        return {name: value for name, value in first if all((name, value) in other for other in others)}

    def pythons(self, config: Config) -> list[str]:
        """Return the interpreters that may have that model's engine, the best first."""
        if config.container:
            return []
        if python := config.python:
            return [self._on_hosts(python) if "/" in python else python]
        if importlib.util.find_spec(config.engine):
            return [sys.executable, "python3"]
        return ["python3"]

    def questions(self, index: int) -> Questions:
        config = self.config
        listeners = ports.stated(config) if index == 0 else {}
        return Questions(
            name=config.deployment_name,
            home=str(Path.home()),
            models=[self._needs(model, self.placements[index]) for model in self.models.values()],
            state_folder=self._on_hosts(config.state_dir) if config.state_dir else None,
            listeners={key: (address.host, address.port) for key, address in listeners.items()},
            names=[node.address for model in self.models.values() for node in model.placement if node.address],
        )

    def with_files(self, run_folder: str) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the document, pointing to copies of this machine's files in that folder, and their contents."""
        document = copy.deepcopy(self.document)
        files: dict[str, str] = {}
        admin = document.get("admin") or {}
        sections = [document, *(document.get("models") or ())]
        places = [(adapter, "file") for section in sections for adapter in section.get("adapters") or ()]
        places += [(admin, "token_file"), (admin.get("tls") or {}, "cert_file"), (admin.get("tls") or {}, "key_file")]
        paths = [(section, key, str(section[key]).strip()) for section, key in places if section.get(key)]
        for section, key, path in paths:
            name = f"files/{len(files)}/{Path(path).name}"
            files[name] = base64.b64encode(read_file(locate(path, self.folder), key)).decode()
            section[key] = f"{run_folder}/{name}"
        return document, files

    def digest(self) -> str:
        asked = (self.config, *parse_entries(self.document), self.with_files("")[1])
        return hashlib.sha256(repr(asked).encode()).hexdigest()

    def _needs(self, config: Config, node: Placement) -> Needs:
        container = config.container
        env = config.env | node.env
        return Needs(
            engine=config.engine,
            pythons=self.pythons(config),
            env={name: env[name] for name in env.keys() & {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}},
            image=container.image if container else None,
            env_files=read_args(container.args, self.folder).values("--env-file") if container else [],
            runtimes=[container.runtime] if container and container.runtime else ["docker", "podman"],
            model_folder=self._model_folder(config),
        )

    def _model_folder(self, config: Config) -> str | None:
        """Return None for a model on the hub, and for one that may be in the image."""
        model = config.model
        if container := config.container:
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
    _, folder, document = load_config(source, note)
    document = spread(document, len(hosts))
    try:
        problems = examine_document(document, folder).problems
    except Refusal as refusal:
        problems = refusal.problems
    local_problems = [problem for problem in problems if not _ONLY_ON_THE_HOSTS.match(problem)]
    return Request(hosts, parse_config(document), document, folder, local_problems)


def parse_hosts(option: str) -> list[str]:
    hosts = [host.strip() for host in option.split(",")]
    for index, host in enumerate(hosts):
        if not _DESTINATION.fullmatch(host):
            raise Refusal(f"--hosts: {host!r} is not a host; give names as `ssh` takes them, such as a,user@192.0.2.2")
        if host in hosts[:index]:
            raise Refusal(f"--hosts: {host} is listed twice")
    return hosts


def admin_by_names(config: Config) -> list[str]:
    """Return what stays of the `admin` section when its files are copied to a host."""
    admin = config.admin
    files = [admin.token_file]
    if admin.tls:
        files += [admin.tls.cert_file, admin.tls.key_file]
    return [str(admin.listen), *(Path(file or "").name for file in files)]
