"""Debian's Prometheus server: unpacked under build/, so it needs no root and starts no service."""

import contextlib
import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support import debian
from tests.support.serve import eventually
from tidegate.workers.node import network

UNPACKED = Path(__file__).parents[2] / "build/prometheus"


def program():
    return shutil.which("prometheus") or str(UNPACKED / "usr/bin/prometheus")


def promtool():
    """Installs it if need be."""
    path = shutil.which("promtool") or str(UNPACKED / "usr/bin/promtool")
    for package in ("prometheus", "promtool"):  # some releases of Debian package it apart from the server
        if not Path(path).exists():
            debian.unpack(UNPACKED, package)
    return path


def install():
    if not Path(program()).exists():
        debian.unpack(UNPACKED, "prometheus")
    promtool()


def query(listen, promql):
    with urllib.request.urlopen(f"http://{listen}/api/v1/query?query={urllib.parse.quote(promql)}") as answer:
        return json.load(answer)["data"]["result"]


@contextlib.contextmanager
def running(folder, listen, target):
    """Scrapes `target` every second."""
    job = {"job_name": "tidegate", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=prometheus-data", f"--web.listen-address={listen}"]
    with subprocess.Popen([program(), *flags, "--log.level=warn"], cwd=folder) as server:
        try:
            eventually(lambda: network.answers(f"http://{listen}/-/ready"))
            yield server
        finally:
            server.kill()
