"""Give a deployment the ports that its config leaves open, and keep its lease."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tidegate.controller import storage
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.config.schema import Config
from tidegate.controller.processes import port_choice
from tidegate.controller.state import leases
from tidegate.controller.state.leases import LOOPBACK, USUAL_PORTS, Lease, lease_of, read_leases
from tidegate.workers.spec import Address


def stated(config: Config) -> dict[str, Address]:
    """Return the addresses that the operator has set, by key."""
    sections = {"listen": config, "admin.listen": config.admin, "metrics.listen": config.metrics}
    return {key: config.listeners[key] for key, section in sections.items() if "listen" in section.model_fields_set}


def filled(document: dict[str, Any], ports: Mapping[str, int]) -> dict[str, Any]:
    """Return the document with those ports, by key, where it sets none and would get another."""
    document = dict(document)
    for key, port in ports.items():
        if port == USUAL_PORTS[key]:
            continue
        section = document
        if parent := key.rpartition(".")[0]:
            section = document[parent] = dict(document.get(parent) or {})
        if section.get("listen") is None:
            section["listen"] = f"{LOOPBACK}:{port}"
    return document


def assign(resolved: ResolvedConfig, run_folder: Path, note: Callable[[str], None]) -> ResolvedConfig:
    """In a deployment's first controller: return the config with all its ports, and take their lease."""
    with storage.locked(leases.file().parent):
        last = lease_of(resolved.state_folder)
        others = [lease for lease in read_leases() if lease != last]
        choice = port_choice.choose(stated(resolved.config), last, others, leases.busy_ports())
        resolved = dataclasses.replace(resolved, document=filled(resolved.document, choice.ports))
        is_a_second_start = last is not None and last.is_running  # which is about to be refused
        if not is_a_second_start:
            _save_controllers(resolved, run_folder, choice.ports)
    for sentence in choice.notes:
        note(sentence)
    return resolved


def renew(resolved: ResolvedConfig, run_folder: Path, assigned: Collection[str]) -> None:
    """In a controller: bring the lease to a config whose ports are settled."""
    with storage.locked(leases.file().parent):
        _save_controllers(resolved, run_folder, assigned)


def kept(wanted: Config, running: ResolvedConfig) -> dict[str, int]:
    """Return the ports for the keys that a running deployment's next config leaves open. This changes nothing."""
    lease = lease_of(running.state_folder)
    if lease is None:
        return {}
    fixed = {key: address for key, address in stated(running.config).items() if key not in (*lease.assigned, "listen")}
    others = [other for other in read_leases() if other != lease]
    busy_ports = set(leases.busy_ports()) - {address.port for address in running.config.listeners.values()}
    return port_choice.choose(fixed | stated(wanted), lease, others, busy_ports).ports


def addresses(config: Config) -> dict[str, str]:
    spelled = {key: address.reachable() for key, address in config.listeners.items()}
    return {key: str(address).replace("localhost:", f"{LOOPBACK}:") for key, address in spelled.items()}


def save(new: Lease) -> None:
    """Store the lease, and take its ports from deployments that have ended. The caller has the lock.

    A deployment serves without a lease too, so a failure is ignored.
    """
    kept = []
    for lease in read_leases():
        if (lease.host, Path(lease.state_folder).resolve()) == (new.host, Path(new.state_folder).resolve()):
            continue
        if lease.is_held:
            kept.append(lease)
            continue
        left = {key: address for key, address in lease.addresses.items() if address not in new.addresses.values()}
        if assigned := [key for key in lease.assigned if key in left]:
            kept.append(dataclasses.replace(lease, addresses=left, assigned=assigned))
    with contextlib.suppress(OSError):
        storage.save_json(leases.file(), leases.FORMAT | {"leases": list(map(dataclasses.asdict, [*kept, new]))})


def _save_controllers(resolved: ResolvedConfig, run_folder: Path, newly_assigned: Collection[str]) -> None:
    config = resolved.config
    in_use = addresses(config)
    assigned = {*newly_assigned, *(USUAL_PORTS.keys() - stated(config).keys())}
    if last := lease_of(resolved.state_folder):  # a document that was filled looks as if it stated them
        assigned |= {key for key in last.assigned if last.addresses[key] == in_use[key]}
    if agent := leases.stamp(os.getppid()):
        folder = str(resolved.state_folder)
        save(Lease(config.deployment_name, folder, "", in_use, sorted(assigned), agent, str(run_folder)))
