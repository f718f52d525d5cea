"""`events`, `logs` and `report`, which also work once the deployment has ended."""

import contextlib
import datetime
import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin.client import NobodyListens, Target, admin_client, as_json
from tidegate.controller.cli import render
from tidegate.controller.cli.finding import Admin, Name, admin_address
from tidegate.controller.cli.remote import READ_TIMEOUT_S, Model, Replica, TlsCa, TokenFile
from tidegate.controller.config.units import parse_address
from tidegate.controller.errors import NotReady, Refusal, TidegateError
from tidegate.controller.state import event_file, last_folders, post_mortem

FOLLOW_EVERY_S = 0.5

State = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Read this deployment's state folder, and ask no controller.")
]


def events(
    model: Model = "",
    state: State = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Show the controller's decisions with their reasons."""
    from tidegate.controller.admin import views
    from tidegate.controller.cli import state_folder

    def stored(folder: Path) -> pb.ListEventsResponse:
        return pb.ListEventsResponse(events=map(views.event, event_file.read(folder)))

    if state:
        listed = stored(state_folder.require(state))
    else:
        admin = admin_address(admin, name)
        try:
            with admin_client(Target(admin, token_file, tls_ca)) as client:
                listed = client.ListEvents(pb.ListEventsRequest(), timeout=READ_TIMEOUT_S)
        except NobodyListens as error:
            listed = stored(state_folder.last_at(admin, error))
    if model:
        about_it = re.compile(rf"model {re.escape(model)}(: |, replica )")
        listed = pb.ListEventsResponse(events=[event for event in listed.events if about_it.match(event.message)])
    print(json.dumps(as_json(listed), indent=2) if json_output else render.events(as_json(listed)))


def logs(
    rank: Annotated[
        int | None, typer.Option(min=0, max=1 << 30, help="Only this rank's node, less other ranks' lines.")
    ] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=1, max=10_000, help="The last so many of each node.")
    ] = 200,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing new lines, until Ctrl-C.")] = False,
    model: Model = "",
    replica: Replica = None,
    state: State = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
) -> None:
    """Show the engine's output, from any node."""
    from tidegate.controller.cli import state_folder

    admin = "" if state else admin_address(admin, name)
    reader = LogReader(Target(admin, token_file, tls_ca), lines, rank, replica, model)
    if follow and state:
        raise Refusal("--follow needs a controller, and --state asks none")
    if follow:
        with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
            reader.follow()
    elif state:
        reader.show_folder(state_folder.require(state))
    else:
        try:
            reader.show(reader.ask())
        except NobodyListens as error:
            reader.show_folder(state_folder.last_at(admin, error))


def report(
    file: Annotated[Path | None, typer.Argument(help="Where to write it; - is standard output.")] = None,
    model: Model = "",
    replica: Replica = None,
    state: State = None,
    name: Name = None,
    admin: Admin = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
) -> None:
    """Pack what a bug report needs into one file, with no secret and no prompt."""
    from tidegate.controller.cli import state_folder

    if state:
        content = state_folder.report_of(state_folder.part_of(state_folder.require(state), model, replica))
    else:
        admin = admin_address(admin, name)
        try:
            with admin_client(Target(admin, token_file, tls_ca)) as client:
                content = client.GetReport(
                    pb.GetReportRequest(replica=replica, model=model), timeout=READ_TIMEOUT_S
                ).file
        except NobodyListens as error:
            content = state_folder.report_of(state_folder.part_of(state_folder.last_at(admin, error), model, replica))
    if file == Path("-"):
        sys.stdout.buffer.write(content)
        return
    file = file or Path(f"tidegate-report-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    try:
        file.write_bytes(content)
    except OSError as error:
        raise TidegateError(f"cannot write {file}: {error.strerror}") from error
    print(f"Wrote {file}. It names your hosts, paths and model.")


class LogReader:
    def __init__(
        self, target: Target, lines: int, rank: int | None, replica: int | None = None, model: str = ""
    ) -> None:
        self._replica, self._model = replica, model
        self._target, self._lines, self._rank = target, lines, rank
        self._positions: dict[str, str] = {}  # by log
        self._heading = ""
        self._silent_nodes: set[str] = set()

    def ask(self) -> Sequence[pb.NodeLog]:
        request = pb.GetLogsRequest(
            rank=self._rank, lines=self._lines, after=self._positions.values(), replica=self._replica, model=self._model
        )
        with admin_client(self._target) as client:
            return client.GetLogs(request, timeout=READ_TIMEOUT_S).nodes

    def show_folder(self, folder: Path) -> None:
        from tidegate.controller.cli import state_folder

        self._show_stored(
            state_folder.logs(state_folder.engines_part_of(folder, self._model, self._replica), self._lines, self._rank)
        )

    def _show_stored(self, nodes: Sequence[post_mortem.NodeLog]) -> None:
        from tidegate.controller.admin import views

        self.show([views.node_log(node) for node in nodes])

    def show(self, nodes: Sequence[pb.NodeLog]) -> None:
        for node in nodes:
            name = f"{node.node}, rank {', '.join(map(str, node.ranks))}" if node.ranks else node.node
            if node.silent:
                if name not in self._silent_nodes:
                    print(f"warning: the worker of {name} has not answered", file=sys.stderr)
                self._silent_nodes.add(name)
                continue
            self._silent_nodes.discard(name)
            self._positions[node.position.partition(":")[0]] = node.position
            if node.missed_lines:
                print(f"warning: {node.missed_lines:,} lines of {name} are only in its log file", file=sys.stderr)
            if node.lines and len(nodes) > 1 and name != self._heading:
                self._heading = name
                print(f"==> {name} <==")
            if node.lines:
                print("\n".join(node.lines), flush=True)

    def follow(self) -> None:
        """Go on through restarts, and wait for a controller that is gone. At first, no answer may be a mistake."""
        from tidegate.controller.cli import state_folder

        try:
            self.show(self.ask())
        except NotReady:
            pass
        except NobodyListens as error:
            folder = state_folder.last_at(self._target.address, error)
            if saved := post_mortem.load(state_folder.engines_part_of(folder, self._model, self._replica)):
                self._show_stored(state_folder.select(saved, self._lines, self._rank, ()))
        is_waiting = False
        while True:
            time.sleep(FOLLOW_EVERY_S)
            try:
                self.show(self.ask())
                is_waiting = False
            except Refusal:
                raise
            except TidegateError as error:
                self._show_last_lines()
                if not is_waiting:
                    print(f"Waiting: {str(error).splitlines()[0]}", file=sys.stderr)
                is_waiting = True

    def _show_last_lines(self) -> None:
        """Show what the engine wrote between the last answer and the deployment's end."""
        from tidegate.controller.cli import state_folder

        folder = last_folders.find(parse_address(self._target.address))
        saved = post_mortem.load(state_folder.engines_part_of(folder, self._model, self._replica)) if folder else None
        if saved and any(node.page and node.page.log_id in self._positions for node in saved.logs):
            self._show_stored(state_folder.select(saved, self._lines, self._rank, list(self._positions.values())))
