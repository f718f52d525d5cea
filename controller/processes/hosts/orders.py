"""What a host is told to run, and the folder where it keeps that while it runs. Only the standard library."""

import fcntl
import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

VERSION = 1
TAG = "tidegate-says:"  # a login script may print to the same stream
ORDERS_VARIABLE = "TIDEGATE_ORDERS"
JOIN_TIMEOUT_S = 300
AWAITING_HOSTS = "waiting for Ray on"  # how the controller's status starts meanwhile
ENDING = "ending"  # on the first host's beacon, once the deployment is over


@dataclass(frozen=True)
class Orders:
    name: str
    digest: str  # of what the operator asked for; empty once an apply has changed that
    addresses: list[str]  # by host, as are the next two
    pythons: list[str]  # those that have Tidegate
    homes: list[str]
    ray_port: int
    beacon_port: int  # where the first host shows the others that the deployment goes on
    ray_token: str = field(repr=False)
    index: int = 0
    in_container: bool = False  # any engine
    # Only the first host gets these.
    document: dict[str, Any] = field(default_factory=dict, repr=False)
    folder: str = ""  # the config's
    files: dict[str, str] = field(default_factory=dict, repr=False)  # in base64, by path in the run folder
    env: dict[str, str] = field(default_factory=dict, repr=False)
    stated_addresses: list[str | None] = field(default_factory=list)  # by host: that of its entry in `placement`
    found_env: list[dict[str, str]] = field(default_factory=list)  # by host: what was chosen for its network
    found_pythons: dict[str, str] = field(default_factory=dict)  # by engine
    other_names: list[list[str]] = field(default_factory=list)  # by host: what a model's `placement` may call it
    fewest_gpus: int = 0  # on any host
    assigned_ports: dict[str, int] = field(default_factory=dict)  # by the keys that the config has left open
    foreign_home: str = ""  # the operator's, if the hosts do not have it
    copies_gateway_files: bool = False  # or else the first host is the operator's machine
    key_header: str = ""  # the file on the operator's machine that the printed `curl` takes its key from
    own_command: str = "tidegate"
    last_output: str = ""  # where the output is kept after the end

    def for_other_host(self, index: int) -> "Orders":
        return replace(self, index=index, document={}, files={}, env={}, last_output="")

    def plain(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Orders":
        if plain.get("version") != VERSION:
            raise ValueError(f"they are not orders of version {VERSION}")
        return cls(**{key: value for key, value in plain.items() if key != "version"})

    @classmethod
    def read(cls, folder: Path) -> "Orders":
        return cls.from_plain(json.loads((folder / "orders").read_bytes()))

    @classmethod
    def of_this_process(cls) -> "Orders | None":
        return cls.read(Path(folder)) if (folder := os.environ.get(ORDERS_VARIABLE)) else None


def run_folder(name: str) -> Path:
    """Return a short path, since Ray's sockets lie in it. Hosts that are containers may share their /tmp."""
    owner = f"{os.getuid()} {Path('/proc/self/ns/net').readlink()} {name}"
    return Path("/tmp", f"tidegate-{hashlib.sha256(owner.encode()).hexdigest()[:12]}")


def open_folder(folder: Path) -> int:
    """Open a run folder, if it is this user's. Its name is known beforehand, so another could have made it."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(handle).st_uid != os.getuid():
        os.close(handle)
        raise PermissionError(f"{folder} belongs to another user")
    return handle


def is_locked(handle: int) -> bool:
    """Tell whether a run folder is locked, as it is until all of its deployment is gone from the host."""
    try:
        fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(handle, fcntl.LOCK_UN)
    return False


def say(message: object) -> None:
    print(TAG + json.dumps(message), flush=True)
