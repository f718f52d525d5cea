"""`tidegate serve`."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from tidegate.controller.cli.checking import ConfigOrModel


def serve(config_or_model: ConfigOrModel) -> None:
    """Run the controller: on RAY_ADDRESS or in a Ray job, or else on an embedded Ray."""
    from tidegate.controller.processes.family import program

    os.execv(sys.executable, [*program("parent"), config_or_model, _own_command()])


def _own_command() -> str:
    on_path, own = shutil.which("tidegate"), Path(sys.argv[0])
    return shlex.quote(str(own)) if own.name == "tidegate" and not (on_path and own.samefile(on_path)) else "tidegate"
