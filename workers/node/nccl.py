"""NCCL's settings, and whether they fit this host's RDMA ports. It needs only the standard library."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tidegate.workers.node.interfaces import GID_INDEX, HCA, RdmaPort

_WITHOUT_RDMA = "to run without RDMA, set NCCL_IB_DISABLE=1"


class Verdict(NamedTuple):
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # NCCL runs with these, though perhaps not as the operator means


def settings(env: Mapping[str, str], system_file: str = "/etc/nccl.conf") -> dict[str, str]:
    """Return `env` on top of NCCL's two files. As in NCCL, the first mention of a variable counts."""
    merged = dict(env)
    for path in (env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), system_file):  # noqa: PTH111
        with contextlib.suppress(OSError):
            for name, value in re.findall(r"^(\w+)=(.*)", Path(path).read_text(errors="replace"), re.MULTILINE):
                merged.setdefault(name, value)
    return merged


def judge(stated: Mapping[str, str], ports: Sequence[RdmaPort]) -> Verdict:
    """Judge the settings of a launch over several hosts, against the active ports of this one."""
    is_disabled = _integer(stated.get("NCCL_IB_DISABLE", "")) not in (None, 0)
    if is_disabled or not (stated.get("NCCL_NET") or "IB").upper().startswith("IB"):
        return Verdict()
    hca = stated.get(HCA, "")
    excludes = hca.startswith("^")
    is_exact = hca.removeprefix("^").startswith("=")
    entries = [entry for entry in hca.removeprefix("^").removeprefix("=").split(",") if entry.partition(":")[0]]
    matches = {entry: [port for port in ports if _matches(entry, port, is_exact)] for entry in entries}
    listed = [port for port in ports if not entries or any(port in named for named in matches.values())]
    chosen = [port for port in ports if port not in listed] if excludes else listed
    names_ports = bool(entries) and not excludes
    active = f"the active ports in /sys/class/infiniband are {', '.join(map(str, ports)) or 'none'}"
    if names_ports and not chosen:
        return Verdict((f"{HCA} is {hca}, which names no port here; {active}. Correct it or, {_WITHOUT_RDMA}",))
    unmatched = [entry for entry in entries if names_ports and not matches[entry]]
    notes = (f"NCCL passes over {', '.join(unmatched)} in {HCA}; {active}",) if unmatched else ()
    complaint, is_of_all = _judge_gid_index(stated.get(GID_INDEX), chosen)
    if complaint and (is_of_all or names_ports):
        return Verdict((complaint,), notes)
    return Verdict((), (*notes, complaint) if complaint else notes)


def _judge_gid_index(value: str | None, chosen: Sequence[RdmaPort]) -> tuple[str | None, bool]:
    """Return a complaint, and whether it is of all the ports. InfiniBand needs no GID, and -1 lets NCCL choose."""
    index = None if value is None else _integer(value)
    if value is None or (index is not None and index < 0):
        return None, False
    lacking = [port for port in chosen if port.is_ethernet and str(index) not in port.gids]
    if not lacking:
        return None, False
    tables = []
    for port in lacking:
        gids = ", ".join(f"{number} ({gid})" for number, gid in port.gids.items())
        tables.append(f"{port} has {gids or 'none'}")
    complaint = f"{GID_INDEX} is {value.strip() or 'empty'}, and of the GIDs in sysfs {'; '.join(tables)}"
    return f"{complaint}. Correct it, or leave it out for NCCL to choose", len(lacking) == len(chosen)


def _matches(entry: str, port: RdmaPort, is_exact: bool) -> bool:
    """Tell whether the entry names that port. An entry is `NAME[:PORT[:RAIL[:PLANE]]]`."""
    name, number, *_ = f"{entry}:".split(":")
    has_name = port.device == name if is_exact else port.device.startswith(name)
    return has_name and (not number or _integer(number) in (port.port, -1))


def _integer(text: str) -> int | None:
    """Read an integer as C does, with anything after it."""
    number = re.match(r"\s*([-+]?(?:(0x)[0-9a-f]+|\d+))", text, re.IGNORECASE)
    return int(number[1], 16 if number[2] else 10) if number else None
