"""This host's IPv4 addresses and RDMA ports. It also runs where there is only the standard library."""

import array
import fcntl
import ipaddress
import socket
import struct
from dataclasses import dataclass, field
from pathlib import Path

GLOO = "GLOO_SOCKET_IFNAME"
NCCL = "NCCL_SOCKET_IFNAME"
HCA = "NCCL_IB_HCA"
GID_INDEX = "NCCL_IB_GID_INDEX"
SYSFS = Path("/sys/class")
_SIOCGIFCONF = 0x8912
_SIOCGIFFLAGS = 0x8913
_SIOCGIFNETMASK = 0x891B
_IFF_RUNNING = 0x40
_IFREQ_BYTES = 40
_MAX_ADDRESSES = 4096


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
    gids: dict[str, str] = field(default_factory=dict)  # the kind and the address of each, by its index
    socket: str = ""  # the same for the devices that share one cable; empty if that is not known

    def __str__(self) -> str:
        return f"{self.device}:{self.port}"


def interfaces(sysfs: Path = SYSFS) -> list[Interface]:
    """Return an entry for each address."""
    entries = []
    table = array.array("B", bytes(_IFREQ_BYTES * _MAX_ADDRESSES))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        request = struct.pack("iP", len(table), table.buffer_info()[0])
        size, _ = struct.unpack("iP", fcntl.ioctl(asker, _SIOCGIFCONF, request))
        for (entry,) in struct.iter_unpack(f"{_IFREQ_BYTES}s", table[:size]):
            name = entry[:16].partition(b"\0")[0].decode(errors="replace").partition(":")[0]
            address = socket.inet_ntoa(entry[20:24])
            mask = socket.inet_ntoa(fcntl.ioctl(asker, _SIOCGIFNETMASK, entry)[20:24])
            (flags,) = struct.unpack_from("H", fcntl.ioctl(asker, _SIOCGIFFLAGS, entry), 16)
            network = ipaddress.ip_interface(f"{address}/{mask}").network
            speed = _read(sysfs / "net" / name / "speed")
            speed_mbps = int(speed) if speed.isdigit() else 0
            entries.append(Interface(name, address, str(network), speed_mbps, is_up=bool(flags & _IFF_RUNNING)))
    return entries


def rdma_ports(sysfs: Path = SYSFS) -> list[RdmaPort]:
    """Return the ports that are active."""
    active = []
    for port in sorted(sysfs.glob("infiniband/*/ports/*")):
        if _read(port / "state").endswith(" ACTIVE"):
            device = port.parents[1]
            # The addresses' table also names a bond or a VLAN, which the device's own list does not.
            names = {_read(path) for path in port.glob("gid_attrs/ndevs/*")} - {""}
            names = names or {path.name for path in device.glob("device/net/*")}
            is_ethernet = _read(port / "link_layer") == "Ethernet"
            active.append(
                RdmaPort(device.name, int(port.name), is_ethernet, sorted(names), _gids(port), _socket(device))
            )
    return active


def _gids(port: Path) -> dict[str, str]:
    gids = {}
    for entry in sorted(port.glob("gids/*"), key=lambda path: int(path.name)):
        gid = _read(entry)
        if gid.removeprefix("fe80").strip("0:"):  # an unused one is zero, but for this prefix
            address = ipaddress.IPv6Address(gid)
            kind = _read(port / "gid_attrs/types" / entry.name)
            gids[entry.name] = f"{kind} {address.ipv4_mapped or address}".strip()
    return gids


def _socket(device: Path) -> str:
    """A card on two PCIe links, as in a DGX Spark, shows each of its sockets as two devices."""
    card = _read(device / "sys_image_guid")
    names = [_read(path) for path in device.glob("device/net/*/phys_port_name")]
    return f"{card} {names[0]}" if card.strip("0:") and len(names) == 1 and names[0] else ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # the kernel's way to say that there is no value
        return ""
