"""Run the cases of `DecodeGraphCache` in an interpreter that has torch and transformers."""

import json
import re
import subprocess

from tests.support.scripts import ROOT, environment

FOLDER = ROOT / "tests/support/in_engine/graph_cases"
CASES = [name for path in sorted(FOLDER.glob("*.py")) for name in re.findall(r"(?m)^def case_(\w+)", path.read_text())]


def run_cases(python, device, folder):
    """Return each case's error, or None."""
    done = subprocess.run([python, FOLDER, device], env=environment(folder), capture_output=True, text=True)
    reports = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"case"'))
    errors = {report["case"]: report["error"] for report in reports}
    print(done.stderr)
    return {case: errors.get(case, f"the process ended first, with status {done.returncode}") for case in CASES}
