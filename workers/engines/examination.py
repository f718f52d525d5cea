"""Have an engine's interpreter say which of Tidegate's hooks fit it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tidegate.workers.runtimes import staging
from tidegate.workers.spec import LaunchError

TIMEOUT_S = 120


def examine(python: Path, engine: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="tidegate-") as folder:
        staging.stage_package(Path(folder))
        env = dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])))
        command = [str(python), "-P", "-m", "tidegate.adapters.doctor", engine]
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S, check=True)
            found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])  # a start-up patch may print too
        except subprocess.CalledProcessError as error:
            raise LaunchError(f"{python} could not examine {engine}:\n{error.stderr.strip()}") from error
        except (subprocess.TimeoutExpired, ValueError, IndexError) as error:
            raise LaunchError(f"{python} gave no answer about {engine}; is it a Python interpreter?") from error
    return found
