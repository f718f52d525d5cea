"""Find the controller that a command is meant for, among this user's deployments on this machine."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tidegate.controller.config import DEFAULT_ADMIN_ADDRESS
from tidegate.controller.errors import Refusal
from tidegate.controller.state.leases import ADMIN, USUAL_PORTS, Lease, busy_ports, read_leases

Name = Annotated[str | None, typer.Option(help="The deployment, if this machine has several.")]
Admin = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", envvar="TIDEGATE_ADMIN", help="The controller's admin API; by default, found."),
]


def admin_address(admin: str | None, name: str | None, configs_name: str | None = None) -> str:
    """Return the address to call. `configs_name` is the name that a config for `apply` would serve under."""
    known = _with_admin()
    if name is not None:
        address = address_by_name(name)
        if address is None:
            raise Refusal(f"no deployment named {name} runs on this machine", *_listing(known))
        if admin not in (None, address):
            raise Refusal(f"{name} is at {address}, and --admin or TIDEGATE_ADMIN says {admin}; give only one")
        return address
    if admin is not None:
        return admin
    # One whose config sets another admin address is never guessed: a `stop` for an ended one must not reach it.
    usual = [lease for lease in known if ADMIN in lease.assigned or lease.addresses[ADMIN] == DEFAULT_ADMIN_ADDRESS]
    if configs_name in {lease.name for lease in usual}:
        address = admin_address(None, configs_name)
        if not any(lease.is_running and lease.name == configs_name for lease in known):
            _show(_listing(known))
        return address
    running = {lease.addresses[ADMIN] for lease in usual if lease.is_running}
    if len(running) > 1:
        raise Refusal("this machine has several deployments", *_listing(known))
    if running:
        return running.pop()
    if USUAL_PORTS[ADMIN] in busy_ports():  # such as another user's
        return DEFAULT_ADMIN_ADDRESS
    _show(_listing(known))
    has_ended_last = usual and address_by_name(usual[-1].name)
    return has_ended_last or DEFAULT_ADMIN_ADDRESS


def address_by_name(name: str) -> str | None:
    """Return the admin address of that deployment, or the one that it last had if no other is there now."""
    known = _with_admin()
    running = {lease.addresses[ADMIN] for lease in known if lease.name == name and lease.is_running}
    if len(running) > 1:
        raise Refusal(f"several deployments are named {name}; pass --admin with {' or '.join(sorted(running))}")
    in_use = {lease.addresses[ADMIN] for lease in known if lease.is_running}
    former = [lease.addresses[ADMIN] for lease in known if lease.name == name and lease.addresses[ADMIN] not in in_use]
    return next(iter(running or reversed(former)), None)


def _with_admin() -> list[Lease]:
    return [lease for lease in read_leases() if ADMIN in lease.addresses]


def _show(lines: Sequence[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def _listing(known: Sequence[Lease]) -> list[str]:
    lines = {
        f"  --name {lease.name}  (serves on {lease.addresses['listen']}, admin API on {lease.addresses[ADMIN]})"
        for lease in known
        if lease.is_running
    }
    return ["To choose one that runs, add:", *sorted(lines)] if lines else []
