"""Debian's Prometheus server: unpacked under build/, so it needs no root and starts no service."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support import debian
from tests.support.serve import eventually
from tidegate.workers.node import network

UNPACKED = Path(__file__).parents[2] / "build/prometheus"
ALERTS = Path(__file__).parents[2] / "deploy/monitoring/prometheus/alerts.yml"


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


def faster_alerts(speedup: int) -> str:
    """Return the shipped rules, with each duration in minutes or hours divided by `speedup`."""

    def shorten(duration: re.Match[str]) -> str:
        seconds = int(duration[1]) * {"m": 60, "h": 3600}[duration[2]]
        return f"{seconds * 1000 // speedup}ms"

    return re.sub(r"\b(\d+)([mh])\b", shorten, ALERTS.read_text())


@contextlib.contextmanager
def running(folder, listen, target, rules=""):
    """Scrapes `target` and evaluates `rules` every second."""
    job = {"job_name": "tidegate", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    config = {"global": {"evaluation_interval": "1s"}, "rule_files": ["rules.yml"], "scrape_configs": [job]}
    (folder / "rules.yml").write_text(rules)
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=prometheus-data", f"--web.listen-address={listen}"]
    with subprocess.Popen([program(), *flags, "--log.level=warn"], cwd=folder) as server:
        try:
            eventually(lambda: network.answers(f"http://{listen}/-/ready"))
            yield server
        finally:
            server.kill()
