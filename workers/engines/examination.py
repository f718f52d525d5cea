"""Ask an engine's interpreter which of Tidegate's hooks fit it, and whether it takes the operator's flags."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tidegate.workers.runtimes import staging
from tidegate.workers.spec import LaunchError

TIMEOUT_S = 120
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
_PARSER_ERROR = re.compile(r"^[^\s:][^\n:]*: error: (.*)", re.MULTILINE | re.DOTALL)


def examine(python: Path, engine: str) -> dict[str, Any]:
    done = _run(python, ["tidegate.adapters.doctor", engine], os.environ)
    if done.returncode:
        raise LaunchError(f"{python} could not examine {engine}:\n{done.stderr.strip()}")
    try:
        found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])  # a start-up patch may print too
    except (ValueError, IndexError) as error:
        raise LaunchError(f"{python} gave no answer about {engine}; is it a Python interpreter?") from error
    return found


def parser_error(
    python: Path, engine: str, device: str, engine_args: Sequence[str], env: Mapping[str, str], folder: Path
) -> str | None:
    """What the engine's own parser says against those flags. Raises if the parser cannot be run here."""
    module = f"tidegate.adapters.{engine}.arguments"
    done = _run(python, [module, device], {**env, **_OFFLINE}, json.dumps(engine_args), folder)
    if said := _PARSER_ERROR.search(done.stderr) if done.returncode == 2 else None:
        return " ".join(said[1].split())
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"{engine}'s parser does not run in {python}: {last_line}")
    return None


def _run(
    python: Path, module: Sequence[str], env: Mapping[str, str], given: str = "", folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory(prefix="tidegate-") as site:
        staging.stage_package(Path(site))
        env = dict(env, PYTHONPATH=os.pathsep.join(filter(None, [site, env.get("PYTHONPATH")])))
        try:
            return subprocess.run(
                [python, "-P", "-m", *module],
                input=given,
                cwd=folder,
                env=env,
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_S,
            )
        except subprocess.TimeoutExpired as error:
            raise LaunchError(f"{python} gave no answer in {TIMEOUT_S} s") from error
