"""Run a script in an engine's interpreter, with Tidegate and this repository on its path."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(site):
    """Return an environment in which any interpreter imports this checkout, through links in the folder `site`."""
    package = Path(site, "tidegate")
    package.mkdir(exist_ok=True)
    (package / "__init__.py").touch()
    for name in ("adapters", "controller", "workers"):
        (package / name).symlink_to(ROOT / name)
    path = os.pathsep.join(filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def lines_of(python, module, *arguments, **env):
    """Yield a script's output as it comes."""
    with tempfile.TemporaryDirectory() as site:
        command, env = [python, "-m", module, *arguments], environment(site) | env
        with subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE) as script:
            try:
                yield from (line.rstrip("\n") for line in script.stdout)
            except BaseException:
                script.kill()
                raise
    assert script.returncode == 0, f"{module} ended with {script.returncode}"


def failed_cases(python, module, **env):
    """Run a script that prints a JSON line for each case, and return the problems of every case that has any."""
    cases = []
    for line in lines_of(python, module, **env):
        print(line, flush=True)
        cases += [json.loads(line)] if line.startswith('{"case"') else []
    assert cases
    return {case["case"]: case["problems"] for case in cases if case["problems"]}
