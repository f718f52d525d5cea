"""Debian's packages, unpacked into a folder: that needs no root and starts no service."""

import subprocess
import tempfile
from pathlib import Path


def unpack(folder, *packages):
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "partial").mkdir()
        apt = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={scratch}",
            f"-oDir::Cache={scratch}",
            "-oAPT::Sandbox::User=root",
        ]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", *packages], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, folder], check=True)
