"""Ask an engine's interpreter which of Tidegate's hooks fit it, and whether it takes the operator's flags."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tidegate.workers.runtimes.interpreter import Interpreter
from tidegate.workers.spec import LaunchError

_PARSER_ERROR = re.compile(r"^[^\s:][^\n:]*: error: (.*)", re.MULTILINE | re.DOTALL)


def examine(python: Interpreter, engine: str) -> dict[str, Any]:
    done = python.run(["-m", "tidegate.adapters.doctor", engine])
    if done.returncode:
        raise LaunchError(f"{python} could not examine {engine}:\n{done.stderr.strip()}")
    try:
        result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])  # a start-up patch may print too
    except (ValueError, IndexError) as error:
        raise LaunchError(f"{python} gave no answer about {engine}; is it a Python interpreter?") from error
    return result


def parser_error(python: Interpreter, engine: str, device: str, engine_args: Sequence[str]) -> str | None:
    """Return what the engine's own parser says against those flags. Raise if the parser cannot be run here."""
    done = python.run(["-m", f"tidegate.adapters.{engine}.arguments", device], json.dumps(engine_args))
    usage_error = _PARSER_ERROR.search(done.stderr)
    if usage_error and done.returncode == 2:
        return " ".join(usage_error[1].split())
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"{engine}'s parser does not run in {python}: {last_line}")
    return None
