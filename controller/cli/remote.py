"""Commands that talk to a running controller."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin.client import Target, Unreachable, admin_client, as_json
from tidegate.controller.cli import live, render
from tidegate.controller.cli.finding import Admin, Name, address_by_name, admin_address
from tidegate.controller.config import DEFAULT_ADMIN_ADDRESS
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes import presence
from tidegate.controller.processes.finishing import stop_without_controller
from tidegate.controller.processes.service import units
from tidegate.controller.state.leases import service_file
from tidegate.controller.tuning.knobs import parse_assignments
from tidegate.workers.runtimes.process import await_end
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE

READ_TIMEOUT_S = 60
CHANGE_TIMEOUT_S = 360
EXIT_TIMEOUT_S = 20
POLL_S = 1

TokenFile = Annotated[Path | None, typer.Option(help=f"Contains the admin token; by default, {ADMIN_TOKEN_VARIABLE}.")]
TlsCa = Annotated[Path | None, typer.Option(envvar="TIDEGATE_ADMIN_TLS_CA", help="Use TLS, and trust this PEM file.")]
Replica = Annotated[
    int | None, typer.Option(min=0, max=1 << 30, metavar="NUMBER", help="Only this replica. The first is 0.")
]
Model = Annotated[str, typer.Option(metavar="NAME", show_default=False, help="Only this entry of `models`.")]


def status(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep showing it; with --json, as a line each second.")
    ] = False,
    model: Model = "",
    replica: Replica = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Show the deployment's state, and each rank's memory and knobs."""
    read = functools.partial(_status, Target(admin_address(admin, name), token_file, tls_ca), replica, model)
    if watch:
        live.watch(read, json_output, live.Picture().draw)
    else:
        _show(read(), json_output, render.status)


def top(
    model: Model = "",
    replica: Replica = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Show the queue, the prefills, the speed, each key's share and the memory, live."""
    target = Target(admin_address(admin, name), token_file, tls_ca)
    live.watch(functools.partial(_status, target, replica, model), json_output, live.Picture().draw_top)


def budget(
    model: Model = "",
    replica: Replica = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Show where each rank's memory goes, what it offered for the KV cache, and which rank set the limit."""
    with admin_client(Target(admin_address(admin, name), token_file, tls_ca)) as client:
        agreed = client.GetBudget(pb.GetBudgetRequest(replica=replica, model=model), timeout=READ_TIMEOUT_S)
    _show(as_json(agreed), json_output, render.budget)


def set_knobs(
    assignments: Annotated[list[str], typer.Argument(metavar="KNOB=VALUE...", help="`auto` as the value unpins.")],
    model: Model = "",
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
) -> None:
    """Pin knobs, all or none. Returns once every rank has applied them."""
    pin, unpin = parse_assignments(assignments)
    with admin_client(Target(admin_address(admin, name), token_file, tls_ca)) as client:
        result = as_json(
            client.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(**pin), unpin=unpin, model=model), timeout=CHANGE_TIMEOUT_S)
        )
    for warning in result["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if result["knobs"] is None:
        print(f"Unpinned for the next launch: {', '.join(unpin)}")
        return
    print(f"Applied on every rank: {render.knobs(result)}")


def restart(
    wait: Annotated[bool, typer.Option(help="Return only once it serves again.")] = True,
    cold: Annotated[bool, typer.Option("--cold", help="Keep nothing: load the weights and measure anew.")] = False,
    model: Model = "",
    replica: Replica = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
) -> None:
    """Let running requests finish, then launch the engine again, with the same config and pins. Aborts a boot."""
    target = Target(admin_address(admin, name), token_file, tls_ca)
    shown = ""
    names = [entry["name"] for entry in _status(target)["models"]] if replica is None else []
    failures = {name: _status(target, replica, name)["failures"] for name in ([model] if model else names or [""])}
    with admin_client(target) as client:
        wanted = client.Restart(
            pb.RestartRequest(cold=cold, replica=replica, model=model), timeout=READ_TIMEOUT_S
        ).generation
    if wait and names:
        _await_models(target, failures)
        return
    while wait:
        now = _status(target, replica or 0, model)  # the first is the last to restart
        if now["state"] == "ready" and now["generation"] >= wanted:
            print(f"Generation {now['generation']} is {now['detail']}.")
            return
        if now["failures"] != failures[model]:
            raise TidegateError(f"{now['failures'][-1]['message']}\nIt is tried again; `tidegate events` has more")
        progress = now["rollout"] if now["state"] == "ready" else now["detail"]
        if progress not in ("", shown):
            shown = progress
            print(shown, flush=True)
        time.sleep(POLL_S)
    print("Restarting.")


def _await_models(target: Target, failures: dict[str, Any]) -> None:
    """Wait until those models have been restarted. `failures` has what each had before."""
    shown = ""
    while True:
        time.sleep(POLL_S)
        now = _status(target)
        models = [model for model in now["models"] if model["name"] in failures]
        for name in (model["name"] for model in models if model["state"] in ("starting", "restarting")):
            if (latest := _status(target, None, name)["failures"]) and latest != failures[name]:
                raise TidegateError(f"{name}: {latest[-1]['message']}\nIt is tried again; `tidegate events` has more")
        if not now["rollout"]:
            break
        if now["rollout"] != shown:
            shown = now["rollout"]
            print(shown, flush=True)
    if failed := [f"{model['name']}: {model['detail']}" for model in models if model["state"] == "failed"]:
        raise TidegateError("\n".join(failed))
    print(f"Restarted: {now['detail']}.")


def stop(
    name: Annotated[str | None, typer.Option(help="Stop this deployment, even if its controller is gone.")] = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
) -> None:
    """Let running requests finish, then take the deployment down."""
    if name is not None and admin is None:
        admin = address_by_name(name) or DEFAULT_ADMIN_ADDRESS
    admin = admin_address(admin, None)
    try:
        with admin_client(Target(admin, token_file, tls_ca)) as client:
            now = client.GetStatus(pb.GetStatusRequest(), timeout=READ_TIMEOUT_S)
            running = now.name
            if name not in (None, running):
                raise Unreachable(f"the controller at {admin} runs {running}, not {name}")
            pid = client.Stop(pb.StopRequest(), timeout=CHANGE_TIMEOUT_S + now.drain_timeout_s).pid
        with contextlib.suppress(psutil.Error):  # it may be on another machine
            parent = psutil.Process(pid)
            if "tidegate" in " ".join(parent.cmdline()):
                await_end([parent], EXIT_TIMEOUT_S)
        presence.await_end(admin, EXIT_TIMEOUT_S)
    except Unreachable as error:
        if name is None:
            raise
        stop_without_controller(name, str(error))
        running = name
    print(f"Stopped {running}.")
    if service_file(running).exists():
        print(f"Its service starts it at the next reboot, or with `systemctl --user start {units.name_of(running)}`.")


def _status(target: Target, replica: int | None = None, model: str = "") -> dict[str, Any]:
    with admin_client(target) as client:
        return as_json(client.GetStatus(pb.GetStatusRequest(replica=replica, model=model), timeout=READ_TIMEOUT_S))


def _show(plain: dict[str, Any], json_output: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    print(json.dumps(plain, indent=2) if json_output else as_text(plain))
