"""`tidegate service`."""

import signal
from typing import Annotated

import typer

from tidegate.controller.cli.serving import Hosts, own_command
from tidegate.controller.cli.sources import Arguments, ConfigOrModel, Service, source_of

app = typer.Typer(help="Make serving come back after a reboot, with systemd and no root.", no_args_is_help=True)


@app.command()
def install(
    config_or_model: ConfigOrModel, arguments: Arguments = None, service: Service = None, hosts: Hosts = None
) -> None:
    """Serve now, and after every reboot, with the config that was last applied. Returns once it serves."""
    from tidegate.controller.processes.service import installing

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    source = source_of(config_or_model, service, arguments)
    if hosts is None:
        installing.install_here(source, own_command())
    else:
        installing.install_on_hosts(source, hosts, own_command())


@app.command()
def remove(name: Annotated[str | None, typer.Option(help="The service, if there are several.")] = None) -> None:
    """Let running requests finish, stop the service, and take it off every machine that has it."""
    from tidegate.controller.processes.service import installing

    installing.remove(name)
