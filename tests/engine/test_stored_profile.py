"""A restart takes the profile that the first boot has stored, unless it is to be cold."""

import re

import pytest

from tests.support.serve import Served, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PHASES = ["placement", "imports", "weights", "profile", "agreement", "warm_up", "endpoint", "canary"]


def test_only_the_first_boot_and_a_cold_restart_probe(tiny_llama, tmp_path):
    memory = {"limit": "3GiB", "floor": "512MiB"}
    with Served(
        tmp_path, {"model": tiny_llama, "device": "cpu", "max_context_tokens": 2048, "memory": memory}
    ) as served:
        first = served.ready().json("budget")
        assert [phase["name"] for phase in served.json("status")["boot_phases"]] == ["ray", *PHASES]
        assert served.cli("restart").returncode == 0
        assert "checking the stored profile" in served.output and "measures anew" not in served.output
        assert [phase["name"] for phase in served.json("status")["boot_phases"]] == ["ending", *PHASES]
        (took,) = (event["message"] for event in served.json("events")["events"] if event["kind"] == "restart")
        assert re.fullmatch(r"the restart took [\d.]+ s: ending [\d.]+(, \w+ [\d.]+){8}", took)
        assert served.json("budget")["probe"] == first["probe"]
        assert served.complete(prompt_of(2000, seed=1))["usage"]["prompt_tokens"] == 2000
        assert served.cli("restart", "--cold").returncode == 0
        assert served.output.count("  probing what a prefill costs") == 2
    assert len(list(served.folder.glob("state/*/profiles/*.json"))) == 1
