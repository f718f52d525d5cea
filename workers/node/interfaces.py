"""This host's IPv4 addresses and RDMA ports. It also runs where there is only the standard library."""

import array
import fcntl
import ipaddress
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

GLOO, NCCL, HCA = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"
SYSFS = Path("/sys/class")
_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCGIFNETMASK = 0x8912, 0x8913, 0x891B
_IFF_RUNNING = 0x40
_IFREQ_BYTES, _MAX_ADDRESSES = 40, 4096


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    network: str
    speed_mbps: int = 0  # 0 if it is not known
    is_up: bool = True  # and has a carrier


@dataclass(frozen=True)
class RdmaPort:
    device: str
    port: int
    is_ethernet: bool  # RoCE; or else InfiniBand, which needs no IP address
    interfaces: list[str]


def interfaces(sysfs: Path = SYSFS) -> list[Interface]:
    """One for each address."""
    found, table = [], array.array("B", bytes(_IFREQ_BYTES * _MAX_ADDRESSES))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        size, _ = struct.unpack(
            "iP", fcntl.ioctl(asker, _SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0]))
        )
        for (entry,) in struct.iter_unpack(f"{_IFREQ_BYTES}s", table[:size]):
            name = entry[:16].partition(b"\0")[0].decode(errors="replace").partition(":")[0]
            address = socket.inet_ntoa(entry[20:24])
            mask = socket.inet_ntoa(fcntl.ioctl(asker, _SIOCGIFNETMASK, entry)[20:24])
            (flags,) = struct.unpack_from("H", fcntl.ioctl(asker, _SIOCGIFFLAGS, entry), 16)
            network, speed = ipaddress.ip_interface(f"{address}/{mask}").network, _read(sysfs / "net" / name / "speed")
            found.append(
                Interface(name, address, str(network), int(speed) if speed.isdigit() else 0, bool(flags & _IFF_RUNNING))
            )
    return found


def rdma_ports(sysfs: Path = SYSFS) -> list[RdmaPort]:
    """Those that are active."""
    found = []
    for port in sorted(sysfs.glob("infiniband/*/ports/*")):
        if _read(port / "state").endswith(" ACTIVE"):
            device = port.parents[1]
            # The addresses' table also names a bond or a VLAN, which the device's own list does not.
            names = {_read(path) for path in port.glob("gid_attrs/ndevs/*")} - {""}
            names = names or {path.name for path in device.glob("device/net/*")}
            found.append(RdmaPort(device.name, int(port.name), _read(port / "link_layer") == "Ethernet", sorted(names)))
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # the kernel's way to say that there is no value
        return ""
