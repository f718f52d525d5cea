"""Stand-ins for `systemctl` and `loginctl`, and Debian's `systemd-analyze`, which only reads units.

No test reaches this machine's own systemd or logind.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import debian
from tests.support.scripts import ROOT

SYSTEMD = ROOT / "build/systemd"
ANALYZE = SYSTEMD / "usr/bin/systemd-analyze"


def install():
    if not ANALYZE.exists():
        debian.unpack(SYSTEMD, "systemd", "libsystemd-shared", "libapparmor1", "libkmod2", "libip4tc2")


def stand_ins(folder):
    """Return a folder for the start of a PATH."""
    folder.mkdir()
    source = Path(__file__).with_name("systemd_stand_in.py").read_text()
    for name in ("systemctl", "loginctl"):
        (folder / name).write_text(f"#!{Path(sys.executable).resolve()} -I\n{source}")
        (folder / name).chmod(0o755)
    return folder


def units_in(home):
    return sorted(home.glob(".config/systemd/user/*.service"))


def lingers(home):
    return (home / "emulated-systemd/lingers").exists()


def journal(home):
    return (home / "emulated-systemd/journal").read_text()


def verify(unit, log_level="info"):
    """Return what the real systemd says of a user's unit, which is nothing if it is sound."""
    install()
    libraries = [*SYSTEMD.glob("**/lib/*-linux-gnu"), *SYSTEMD.glob("**/lib/*-linux-gnu/systemd")]
    with tempfile.TemporaryDirectory() as scratch:
        env = {
            "HOME": scratch,
            "XDG_RUNTIME_DIR": scratch,
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "SYSTEMD_UNIT_PATH": str(SYSTEMD / "usr/lib/systemd/user"),
            "SYSTEMD_LOG_LEVEL": log_level,
        }
        command = [ANALYZE, "--user", "--man=no", "--generators=no", "verify", unit.name]
        (Path(scratch) / unit.name).write_bytes(unit.read_bytes())
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, errors="surrogateescape")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr
