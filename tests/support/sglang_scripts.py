"""Scripts that use the adapters on SGLang's own classes, with no server."""

import json
import os
import subprocess

from tests.support.serve import IN_ENGINE
from tidegate.workers.runtimes.staging import stage_package


def printed_by(python, script, folder, *arguments):
    """Run the script, and return the JSON in its last line."""
    stage_package(folder)
    env = {**os.environ, "PYTHONPATH": str(folder), "SGLANG_USE_CPU_ENGINE": "1"}
    output = subprocess.check_output([python, IN_ENGINE / script, *arguments], env=env, text=True)
    return json.loads(output.splitlines()[-1])
