"""Download and build all that the engine tests need, while there is a network: `python -m tests.prepare`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import containers, hosts, older_builds, prometheus, systemd, vllm_builds
from tests.support.models import CHAT_MODEL
from tidegate.controller import version
from tidegate.controller.config import models
from tidegate.controller.config.loading import parse_config
from tidegate.workers.engines import ENGINES, environments

ROOT = Path(__file__).parent.parent
WHEEL_ENV = ROOT / "build/wheel-env"
SOURCES = ("adapters", "controller", "workers")


def install_wheel():
    """Into an environment of its own, so that a missing file or requirement shows."""
    pip = [WHEEL_ENV / "bin/python", "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as scratch:
        for name in SOURCES:  # from a copy: setuptools would pack stale files from build/
            shutil.copytree(ROOT / name, Path(scratch, name))
        for name in ("pyproject.toml", "setup.py", "README.md"):
            shutil.copy(ROOT / name, scratch)
        version.stamp(Path(scratch, "controller"))
        subprocess.run([sys.executable, "-m", "venv", WHEEL_ENV], check=True)
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, scratch], check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        subprocess.run([*pip, "install", "--no-deps", "--force-reinstall", wheel], check=True)
        subprocess.run([*pip, "install", "--no-compile", wheel], check=True)


if __name__ == "__main__":
    environments.install(ENGINES["sglang"], "cpu", print)
    models.fetch(models.model_of(parse_config({"model": CHAT_MODEL}), ROOT), [])
    install_wheel()
    prometheus.install()
    containers.install()
    hosts.install()
    systemd.install()
    vllm_builds.cpu_python()
    vllm_builds.unpack_official_wheel()
    older_builds.install()
