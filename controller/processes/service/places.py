"""The machines that a service is on, and the command's end of the link to each."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.controller import storage
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes.hosts.ssh import Shell
from tidegate.controller.state.leases import service_file

FORMAT = {"format": "tidegate-service-hosts", "version": 1}
_SUFFIX = ".hosts"


@dataclass(frozen=True)
class Place:
    label: str  # of the service there
    shell: Shell
    python: str  # which has Tidegate

    @classmethod
    def here(cls, label: str) -> "Place":
        return cls(label, Shell("", direct=True), sys.executable)


class Link:
    """The link to `machine` in one place."""

    def __init__(self, place: Place, request: object) -> None:
        self._prefix = f"{place.shell.host}: " if place.shell.host else ""
        self._session = place.shell.start([place.python, "-P", "-m", f"{__package__}.machine"])
        self._session.send(request)

    def tell(self, word: str) -> None:
        self._session.send(word)

    def problems(self) -> list[str]:
        """Show the output of the step that is under way, and return what went wrong in it."""
        for message in self._session.messages():
            if "line" not in message:
                return [self._prefix + message["error"]] if "error" in message else []
            print(message["line"], flush=True)
        return [self._prefix + self._session.close()]

    def close(self) -> None:
        self._session.close()


def installed_names() -> list[str]:
    """Return the services that are on this machine, or were installed on hosts from it."""
    files = [path for suffix in (".json", _SUFFIX) for path in service_file("").parent.glob(f"*{suffix}")]
    return sorted({path.stem.partition(":")[0] for path in files})


def local_places(name: str) -> list[Place]:
    files = service_file(name).parent.glob("*.json")
    return [Place.here(path.stem) for path in sorted(files) if path.stem.partition(":")[0] == name]


def remembered_hosts(name: str) -> list[Place]:
    try:
        stored = json.loads(hosts_file(name).read_bytes())
        if stored["version"] != FORMAT["version"]:
            raise ValueError(f"it is of version {stored['version']}")
        return [Place(host["label"], Shell(**host["shell"]), host["python"]) for host in stored["hosts"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TidegateError(f"cannot read {hosts_file(name)}: {error}") from None


def remember_hosts(name: str, hosts: Sequence[Place]) -> None:
    path = hosts_file(name)
    if not hosts:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not empty
            path.parent.rmdir()
        return
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        storage.save_json(path, FORMAT | {"hosts": list(map(dataclasses.asdict, hosts))})
    except OSError as error:
        raise TidegateError(f"cannot write {path}: {error.strerror}") from error


def hosts_file(name: str) -> Path:
    return service_file(name).with_suffix(_SUFFIX)
