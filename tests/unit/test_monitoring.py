import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support import prometheus
from tests.support.dashboard import DASHBOARD, panel_queries
from tidegate.controller.config.loading import parse_config

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"


def load(name):
    return yaml.safe_load((MONITORING / name).read_text())


def rules():
    return [rule for group in load("prometheus/alerts.yml")["groups"] for rule in group["rules"]]


def table_of(page):
    """The first two cells of each row that starts with a name."""
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def run_promtool(*arguments):
    command = [prometheus.promtool(), *arguments]
    done = subprocess.run(command, cwd=MONITORING / "prometheus", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_committed_dashboard_is_what_the_generator_prints():
    printed = subprocess.check_output([sys.executable, MONITORING / "dashboard.py"], text=True)
    assert DASHBOARD.read_text() == printed, "run `make dashboard`"


@pytest.mark.parametrize("path", [DASHBOARD, MONITORING / "prometheus/alerts.yml"], ids=lambda path: path.name)
def test_every_metric_that_is_named_exists(path):
    named = {name.removesuffix("_bucket") for name in re.findall(r"\btidegate_\w+", path.read_text())}
    assert named and named <= set(table_of("metrics.md"))


def test_every_panel_query_is_valid_promql(tmp_path):
    records = [{"record": f"panel:{n}", "expr": promql} for n, (_, promql) in enumerate(panel_queries("v3.2"))]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": records}]}))
    assert f"{len(records)} rules found" in run_promtool("check", "rules", tmp_path / "panels.yml")


def test_every_panel_matches_the_name_of_its_deployment_as_text():
    for title, promql in panel_queries("v3.2"):
        selectors = re.findall(r"\btidegate_\w+(\{.*?\})?", promql)
        assert selectors and all('deployment="v3.2"' in selector for selector in selectors), title


def test_the_scrape_config_is_valid_and_loads_every_rule():
    assert f"{len(rules())} rules found" in run_promtool("check", "config", "prometheus.yml")


def test_the_rules_are_valid_and_pass_their_tests():
    assert "SUCCESS" in run_promtool("check", "rules", "--lint-fatal", "alerts.yml")
    assert "SUCCESS" in run_promtool("test", "rules", "alerts_test.yml")


def test_every_alert_fires_in_some_rule_test():
    checks = [
        check for case in load("prometheus/alerts_test.yml")["tests"] for check in case.get("alert_rule_test", [])
    ]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {rule["alert"] for rule in rules()}


def test_the_manual_lists_every_alert_with_its_severity():
    alerts = {name: severity for name, severity in table_of("monitoring.md").items() if name.startswith("Tidegate")}
    assert alerts == {rule["alert"]: rule["labels"]["severity"] for rule in rules()}


def test_prometheus_scrapes_the_default_address_and_grafana_knows_how_often():
    config = load("prometheus/prometheus.yml")
    (job,), (source,) = config["scrape_configs"], load("grafana/datasources/prometheus.yml")["datasources"]
    assert job["static_configs"] == [{"targets": [str(parse_config({"model": "m"}).metrics.listen)]}]
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]


def test_the_containers_listen_on_loopback_and_have_no_default_password():
    services = load("compose.yaml")["services"]
    (source,) = load("grafana/datasources/prometheus.yml")["datasources"]
    address, grafana = urlsplit(source["url"]), services["grafana"]["environment"]
    assert f"--web.listen-address={address.netloc}" in services["prometheus"]["command"]
    assert address.hostname == grafana["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    assert re.fullmatch(r"\$\{\w+:\?.*\}", grafana["GF_SECURITY_ADMIN_PASSWORD"])


def test_grafana_finds_the_dashboard_where_it_is_mounted():
    mounts = [volume.split(":") for volume in load("compose.yaml")["services"]["grafana"]["volumes"]]
    folders = {inside: MONITORING / outside for outside, inside, *_ in mounts if outside.startswith("./")}
    (provider,) = load(folders["/etc/grafana/provisioning/dashboards"] / "tidegate.yml")["providers"]
    assert folders[provider["options"]["path"]] == DASHBOARD.parent
    assert all(folder.is_dir() for folder in folders.values())
