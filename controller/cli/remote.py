"""Commands that talk to a running controller."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Annotated, Any

import psutil
import typer

from tidegate.controller.admin import DEFAULT_ADDRESS
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin.client import Unreachable, admin_client, as_json
from tidegate.controller.cli import render
from tidegate.controller.errors import Refusal
from tidegate.controller.knobs import parse_assignments
from tidegate.workers.process import await_end

READ_TIMEOUT_S = 60
CHANGE_TIMEOUT_S = 360
EXIT_TIMEOUT_S = 5

Admin = Annotated[str, typer.Option(metavar="HOST:PORT", envvar="TIDEGATE_ADMIN", help="The controller's admin API.")]


def status(admin: Admin = DEFAULT_ADDRESS, json_output: render.JsonFlag = False) -> None:
    """Show the deployment's state, and each rank's memory and knobs."""
    with admin_client(admin) as client:
        _show(as_json(client.GetStatus(pb.GetStatusRequest(), timeout=READ_TIMEOUT_S)), json_output, render.status)


def budget(admin: Admin = DEFAULT_ADDRESS, json_output: render.JsonFlag = False) -> None:
    """Show where each rank's memory goes, what it offered for the KV cache, and which rank set the limit."""
    with admin_client(admin) as client:
        _show(as_json(client.GetBudget(pb.GetBudgetRequest(), timeout=READ_TIMEOUT_S)), json_output, render.budget)


def events(admin: Admin = DEFAULT_ADDRESS, json_output: render.JsonFlag = False) -> None:
    """Show the controller's decisions with their reasons."""
    with admin_client(admin) as client:
        _show(as_json(client.ListEvents(pb.ListEventsRequest(), timeout=READ_TIMEOUT_S)), json_output, render.events)


def logs(
    rank: Annotated[
        int | None, typer.Option(min=0, max=1 << 30, help="Only this rank's node, less other ranks' lines.")
    ] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=1, max=10_000, help="The last so many of each node.")
    ] = 200,
    admin: Admin = DEFAULT_ADDRESS,
) -> None:
    """Show the engine's output, from any node."""
    with admin_client(admin) as client:
        nodes = client.GetLogs(pb.GetLogsRequest(rank=rank, lines=lines), timeout=READ_TIMEOUT_S).nodes
    for node in nodes:
        heading = [f"==> {node.node}, rank {', '.join(map(str, node.ranks))} <=="] if len(nodes) > 1 else []
        print("\n".join([*heading, *node.lines]))


def set_knobs(
    assignments: Annotated[list[str], typer.Argument(metavar="KNOB=VALUE...", help="`auto` as the value unpins.")],
    admin: Admin = DEFAULT_ADDRESS,
) -> None:
    """Pin knobs, all or none. Returns once every rank has applied them."""
    pin, unpin = parse_assignments(assignments)
    with admin_client(admin) as client:
        result = as_json(
            client.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(**pin), unpin=unpin), timeout=CHANGE_TIMEOUT_S)
        )
    print(f"Applied on every rank: {render.knobs(result['knobs'], result['pinned'])}")


def stop(
    name: Annotated[str | None, typer.Option(help="Stop this deployment, even if its controller is gone.")] = None,
    admin: Admin = DEFAULT_ADDRESS,
) -> None:
    """Let running requests finish, then take the deployment down."""
    try:
        with admin_client(admin) as client:
            running = client.GetStatus(pb.GetStatusRequest(), timeout=READ_TIMEOUT_S).name
            if name not in (None, running):
                raise Unreachable(f"the controller at {admin} runs {running}, not {name}")
            pid = client.Stop(pb.StopRequest(), timeout=CHANGE_TIMEOUT_S).pid
        with contextlib.suppress(psutil.Error):  # it may be on another machine
            await_end([psutil.Process(pid)], EXIT_TIMEOUT_S)
    except Unreachable as error:
        if name is None:
            raise
        if not os.environ.get("RAY_ADDRESS"):
            raise Refusal(
                f"{error}",
                f"To look for {name} on a cluster, set RAY_ADDRESS. An embedded Ray ends with its controller.",
            ) from None
        _stop_on_cluster(running := name)
    print(f"Stopped {running}.")


def _stop_on_cluster(name: str) -> None:
    from tidegate.controller import cluster

    with cluster.connected(os.environ["RAY_ADDRESS"]):
        from tidegate.controller.group import Group

        group = Group.find(name)
        group.drain(hurry=lambda: False)
        group.dissolve()


def _show(plain: dict[str, Any], json_output: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    print(json.dumps(plain, indent=2) if json_output else as_text(plain))
