"""The committed Grafana dashboard, and the queries that Grafana would send for it."""

import json
from pathlib import Path
from string import Template

DASHBOARD = Path(__file__).parents[2] / "deploy/monitoring/grafana/dashboards/tidegate.json"


def panel_queries(deployment: str) -> list[tuple[str, str]]:
    """(panel title, PromQL) for every target, with all ranks chosen. A variable that is not known here is an error."""
    board = json.loads(DASHBOARD.read_text())
    variables = {variable["name"]: variable for variable in board["templating"]["list"]}
    values = {"deployment": deployment, "rank": variables["rank"]["allValue"], "__rate_interval": "20s"}
    values |= {"model": "", "replica": "0"}
    return [
        (panel["title"], Template(target["expr"]).substitute(values))
        for panel in board["panels"]
        if panel["type"] != "row"
        for target in panel["targets"]
    ]
