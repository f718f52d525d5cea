"""`tidegate serve`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from tidegate.controller.cli.sources import Arguments, ConfigOrModel, Service, source_of

Hosts = Annotated[
    str | None, typer.Option(metavar="A,B", help="Serve on these hosts, over SSH. The first has the endpoint.")
]


def serve(
    config_or_model: ConfigOrModel,
    arguments: Arguments = None,
    service: Service = None,
    hosts: Hosts = None,
) -> None:
    """Run the controller: on --hosts, on RAY_ADDRESS or in a Ray job, or else on an embedded Ray."""
    source = source_of(config_or_model, service, arguments)
    if hosts is not None:
        from tidegate.controller.processes.hosts import launching

        launching.serve(source, hosts, own_command())

    from tidegate.controller.processes.family import program

    # A script's arguments may contain a secret, and every user can read a command line.
    os.execve(sys.executable, [*program("agent"), own_command()], os.environ | source.as_env())


def own_command() -> str:
    on_path = shutil.which("tidegate")
    program = Path(sys.argv[0])
    if program.name != "tidegate" or (on_path and program.samefile(on_path)):
        return "tidegate"
    return shlex.quote(str(program))
