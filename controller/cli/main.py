"""The entry point. Commands import what is heavy only when they run."""

import sys
from typing import Annotated

import typer

from tidegate.controller.cli import (
    applying,
    checking,
    engines,
    examining,
    importing,
    planning,
    remote,
    service,
    serving,
)
from tidegate.controller.errors import TidegateError
from tidegate.controller.version import describe
from tidegate.workers.spec import LaunchError

app = typer.Typer(
    help="Serve a long-context model and keep every rank inside its memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serving.serve,
    checking.check,
    engines.install_engine,
    engines.doctor,
    planning.plan,
    remote.status,
    remote.top,
    remote.budget,
    examining.events,
    examining.logs,
    examining.report,
):
    app.command()(command)
app.command("import")(importing.import_recipe)
app.command("set")(remote.set_knobs)
app.command()(applying.apply)
app.command()(remote.restart)
app.command()(remote.stop)
app.add_typer(service.app, name="service")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tidegate {describe()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the release and commit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except (TidegateError, LaunchError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, TidegateError) else 1)
