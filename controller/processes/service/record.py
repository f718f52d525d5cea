"""All that a service starts from, in one private file on each machine. Its unit has only that file's path."""

import base64
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidegate.controller import storage
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.state.leases import service_file

if TYPE_CHECKING:
    from tidegate.controller.config.resolved import ResolvedConfig

FORMAT = {"format": "tidegate-service", "version": 1}
VARIABLE = "TIDEGATE_SERVICE"  # the file's path, in the processes that a unit has started


@dataclass(frozen=True)
class Service:
    name: str
    log: str  # the agent's output
    own_command: str = "tidegate"
    env: dict[str, str] = field(default_factory=dict, repr=False)
    document: dict[str, Any] = field(default_factory=dict, repr=False)  # with the values of its references
    folder: str = ""  # the config's
    adapters: dict[str, str] = field(default_factory=dict, repr=False)  # in base64, by their `file`
    models: dict[str, Any] = field(default_factory=dict, repr=False)  # each entry's `Model`, as it was last found
    orders: Orders | None = None  # under `--hosts`
    run_folder: str = ""  # there, where the document has the copies of its files

    @property
    def index(self) -> int:
        return self.orders.index if self.orders else 0

    @property
    def label(self) -> str:
        """Return what names its file and its unit. Hosts may share a home, and no deployment's name has a colon."""
        return f"{self.name}:{self.index + 1}" if self.index else self.name

    @property
    def adapter_sources(self) -> dict[str, bytes]:
        return {file: base64.b64decode(source) for file, source in self.adapters.items()}

    def examine(self, run_folder: Path) -> "ResolvedConfig":
        """Return the config to start from."""
        from pydantic import TypeAdapter  # a host's agent imports this module, and must stay small

        from tidegate.controller.config.models import Model
        from tidegate.controller.config.resolved import examine_document

        last_models = TypeAdapter(dict[str, Model]).validate_python(self.models)
        document = self.document_in(run_folder)
        return examine_document(document, Path(self.folder), self.adapter_sources, last_models=last_models)

    def document_in(self, run_folder: Path) -> dict[str, Any]:
        """Return the document for that run folder, whose name may differ after a reboot."""
        if not self.run_folder:
            return self.document
        moved: dict[str, Any] = json.loads(json.dumps(self.document).replace(f"{self.run_folder}/", f"{run_folder}/"))
        return moved

    def with_config(self, resolved: "ResolvedConfig") -> "Service":
        sources = [
            pair for model in resolved.models for pair in zip(model.config.adapters, model.adapters, strict=True)
        ]
        adapters = _encoded({adapter.file: read.source for adapter, read in sources})
        service = dataclasses.replace(self, document=resolved.document, folder=str(resolved.folder), adapters=adapters)
        return service.with_models(resolved)

    def with_models(self, resolved: "ResolvedConfig") -> "Service":
        models = {entry.model_name: dataclasses.asdict(entry.model) for entry in resolved.entries}
        return dataclasses.replace(self, models=models)

    def with_running_config(self, resolved: "ResolvedConfig", run_folder: Path) -> "Service":
        """Return the service with that config, and on a first host with the files that were sent for it."""
        service = self.with_config(resolved)
        if self.orders is None:
            return service
        copies = [path for path in run_folder.glob("files/*/*") if path.suffix != ".part"]
        files = _encoded({str(path.relative_to(run_folder)): path.read_bytes() for path in copies})
        orders = dataclasses.replace(
            Orders.read(run_folder),
            document={},
            files=files,
            # A `serve --hosts` by hand has others of these three than the other hosts' services know.
            ray_port=self.orders.ray_port,
            beacon_port=self.orders.beacon_port,
            ray_token=self.orders.ray_token,
        )
        return dataclasses.replace(service, orders=orders, run_folder=str(run_folder))

    def plain(self) -> dict[str, Any]:
        return FORMAT | dataclasses.asdict(self) | {"orders": self.orders.plain() if self.orders else None}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Service":
        if plain["version"] != FORMAT["version"]:
            raise ValueError(f"it is of version {plain['version']}, and this Tidegate reads {FORMAT['version']}")
        fields = {key: value for key, value in plain.items() if key not in FORMAT}
        if fields["orders"]:
            fields["orders"] = Orders.from_plain(fields["orders"])
        return cls(**fields)

    @classmethod
    def read(cls, path: Path) -> "Service":
        try:
            return cls.from_plain(json.loads(path.read_bytes()))
        except (OSError, ValueError, LookupError, TypeError) as error:
            problem = f"cannot read the service's file {path}: {error}"
            raise TidegateError(f"{problem}; run `tidegate service remove`, and install it again") from None

    @classmethod
    def of_this_process(cls) -> "Service | None":
        return cls.read(Path(path)) if (path := os.environ.get(VARIABLE)) else None

    def save(self) -> None:
        """The caller has the lock of the file's folder."""
        storage.save_private(service_file(self.label), json.dumps(self.plain(), indent=1).encode())


def keep_config(resolved: "ResolvedConfig", run_folder: Path) -> None:
    """In a controller: have the deployment's service, if it has one, start from this config from now on."""
    orders = Orders.of_this_process()

    def changed(service: Service) -> Service:
        if service.orders and orders:
            is_its_own = service.orders.addresses == orders.addresses
        else:
            is_its_own = service.orders is orders and Path(service.log).parent.resolve() == state_folder
        return service.with_running_config(resolved, run_folder) if is_its_own else service

    state_folder = resolved.state_folder.resolve()
    _change(resolved.config.deployment_name, changed)


def keep_models(resolved: "ResolvedConfig") -> None:
    """In a service's controller: note what it has found of the models, of which the installer may have seen none."""
    with contextlib.suppress(TidegateError):  # it serves all the same
        _change(resolved.config.deployment_name, lambda service: service.with_models(resolved))


def keep_files(name: str, contents: Mapping[str, bytes]) -> None:
    """On a first host: keep new copies of the gateway's files, or a revoked key would be back after a reboot."""

    def changed(service: Service) -> Service:
        if service.orders is None:
            return service
        orders = dataclasses.replace(service.orders, files=service.orders.files | _encoded(contents))
        return dataclasses.replace(service, orders=orders)

    _change(name, changed)


def _change(name: str, changed: Callable[[Service], Service]) -> None:
    path = service_file(name)
    if not path.exists():
        return
    with storage.locked(path.parent):
        if path.exists():  # it may have been removed meanwhile
            try:
                changed(Service.read(path)).save()
            except OSError as error:
                raise TidegateError(f"cannot write the service's file {path}: {error.strerror}") from error


def _encoded(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in contents.items()}
