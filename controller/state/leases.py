"""The addresses that each of this user's deployments has on this machine, or last had.

A host's survey reads them before Tidegate is there, so this keeps to the standard library.
"""

import contextlib
import json
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

FORMAT = {"format": "tidegate-leases", "version": 1}
ADMIN = "admin.listen"
USUAL_PORTS = {"listen": 8000, ADMIN: 50051, "metrics.listen": 9400}  # by config key
SPAN = 64  # how many ports, from a usual one on, may be assigned
LOOPBACK = "127.0.0.1"
# A row of the kernel's table: on all addresses or on loopback, which IPv6 may map, and in the state LISTEN.
_LISTENER = re.compile(r"\d: (?:0+|(?:0+FFFF0000)?0100007F):(\w{4}) \S+ 0A ")


@dataclass(frozen=True)
class Lease:
    name: str
    state_folder: str
    host: str  # the first of `--hosts`, whose ports are forwarded here; or else empty
    addresses: dict[str, str]  # by config key, as a client on this machine spells them
    assigned: list[str]  # the keys that its config has left to Tidegate
    process: str  # the `stamp` of its agent, or of the command that forwards its ports
    run_folder: str = ""
    is_running: bool = False  # this and the next are found out when it is read
    has_service: bool = False

    @property
    def is_held(self) -> bool:
        """Tell whether it uses its ports now, or will by itself after a reboot."""
        return self.is_running or self.has_service

    @property
    def pid(self) -> int:
        return int(self.process.partition(" ")[0])

    @property
    def assigned_ports(self) -> dict[str, int]:
        return {key: int(self.addresses[key].rpartition(":")[2]) for key in self.assigned}


def user_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tidegate")


def service_file(name: str) -> Path:
    return user_folder() / ".services" / f"{name}.json"


def file() -> Path:
    """Name the file after the machine, since several may share a home."""
    return user_folder() / ".ports" / f"{socket.gethostname()}.json"


def read_leases() -> list[Lease]:
    """Return the leases, the newest last. A file that cannot be read has none."""
    leases = []
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(file().read_bytes())
        for plain in stored["leases"] if stored["version"] == FORMAT["version"] else ():
            is_running = plain["process"] == stamp(Lease(**plain).pid)
            has_service = service_file(plain["name"]).exists()
            leases.append(Lease(**plain | {"is_running": is_running, "has_service": has_service}))
    return leases


def lease_of(state_folder: Path) -> Lease | None:
    """Return the lease of the deployment that has run on this machine from that folder."""
    for lease in read_leases():
        if not lease.host and Path(lease.state_folder).resolve() == state_folder.resolve():
            return lease
    return None


def stamp(pid: int) -> str | None:
    """Return what tells a living process from any other that has had its id, also before a reboot."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    started_at = int(fields[18])
    return None if state == b"Z" else f"{pid} {started_at} {boot}"


def busy_ports() -> list[int]:
    """Return the ports at which some program takes connections to 127.0.0.1."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):  # the kernel may have no IPv6
            ports |= {int(port, 16) for port in _LISTENER.findall(Path("/proc/net", table).read_text())}
    return sorted(ports)
