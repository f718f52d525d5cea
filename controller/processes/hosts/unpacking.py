"""Make an environment in a host's cache from the archive on standard input, whole or not at all."""

import json
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

from tidegate.controller.processes.hosts.orders import say

LAST_MEMBER = "tidegate-complete"  # an archive that is cut between two files looks whole
_IMPORT_CHECK = "import ray.scripts.scripts, tidegate.controller.processes.controller"


def main() -> None:
    final = Path(json.loads(sys.stdin.buffer.readline()))
    final.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=final.parent) as scratch:
        # With an environment of its own it needs no PYTHONPATH, which the engine would inherit.
        root = Path(scratch, "env")
        venv.create(root, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
            archive.extractall(site)
        (site / LAST_MEMBER).unlink()
        check = subprocess.run([root / "bin/python", "-I", "-c", _IMPORT_CHECK], capture_output=True, errors="replace")
        if check.returncode:
            sys.exit(f"the libraries do not run there: {' '.join(check.stderr.splitlines()[-1:])}")
        python = shlex.quote(str(final / "bin/python"))
        (root / "bin/tidegate").write_text(f'#!/bin/sh\nexec {python} -I -m tidegate.controller.cli "$@"\n')
        (root / "bin/tidegate").chmod(0o755)
        try:
            root.rename(final)
        except OSError:
            if not final.exists():  # or a host with the same home was faster
                raise
    say("done")
