import dataclasses
import json
from pathlib import Path

import pytest

from tests.support.samples import GIB, own_gpus
from tests.support.serve import run_tidegate
from tidegate.adapters.messages import Hello
from tidegate.controller.budget import plans, reports
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import Refusal
from tidegate.controller.events import EventLog
from tidegate.controller.preflight import examine
from tidegate.controller.recovery.precautions import Precautions
from tidegate.controller.sizing import Sizing

# As SGLang wrote it on an H100, with a backend whose buffers grow with the prefix, under a limit of 8 GiB.
STORED = Path(__file__).parent / "stored/boot-report-v1.json"


def plan(*flags):
    done = run_tidegate("plan", STORED, "--json", *flags)
    answer = json.loads(done.stdout)
    assert done.returncode == (0 if answer["fits"] else 2)
    return answer["budget"] or answer["problems"][0]


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_stored_report_of_version_1_opens_whole(tmp_path):
    report = reports.load(STORED)
    saved = json.loads(reports.save(report, tmp_path).read_text())
    assert holds(saved, json.loads(STORED.read_text()) | {"version": reports.VERSION})
    assert plans.plan(report, report.wishes).kv_tokens == pytest.approx(report.outcome.kv_tokens, rel=0.02)


def test_plan_says_whether_a_context_chunk_or_floor_fits():
    same, longer, smaller = plan(), plan("--context", "128k"), plan("--chunk", "512")
    assert longer["context_tokens"] == 131072 and longer["kv_tokens"] < same["kv_tokens"] < smaller["kv_tokens"]
    assert {"name": "transient", "origin": "extrapolated"}.items() <= longer["ranks"][0]["items"][4].items()
    assert "short; a context of" in plan("--floor", "6GiB")
    assert 2048 < plan("--floor", "6GiB", "--context", "auto")["context_tokens"] < 65536
    assert "more than the model's 131,072" in plan("--context", "1m")
    assert "It fits" in run_tidegate("plan", STORED).stdout
    assert "--chunk: 'big' is not" in run_tidegate("plan", STORED, "--chunk", "big").stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "not a boot report"),
        (lambda text: "[]", "not a boot report"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "reads reports up to version 2, not 3"),
        (lambda text: text.replace('"weights_bytes"', '"w"'), "damaged at offers.0.weights_bytes"),
        (lambda text: text.replace('"page_tokens": 1', '"page_tokens": 0'), "not positive"),
    ],
)
def test_a_damaged_or_newer_report_is_refused_with_the_cause(tmp_path, damage, message):
    (tmp_path / "boot-1.json").write_text(damage(STORED.read_text()))
    with pytest.raises(Refusal, match=message):
        reports.load(tmp_path)


def test_late_bytes_carry_over_from_the_newest_boot_with_the_same_settings(tmp_path):
    report = reports.load(STORED)
    for day, fingerprint, late in ((1, "same", 10), (2, "same", 20), (3, "other", 30), (4, "same", None)):
        outcome = late and dataclasses.replace(report.outcome, late_bytes=(late,))
        changes = {"time": f"2026-01-0{day}T00:00:00+00:00", "fingerprint": fingerprint, "outcome": outcome}
        reports.save(dataclasses.replace(report, **changes), tmp_path)
    (tmp_path / "boot-9.json").write_text("cut off")
    assert (reports.last_late_bytes(tmp_path, "same"), reports.last_late_bytes(tmp_path, "new")) == ({0: 20}, {})


def test_a_boot_that_dies_after_the_agreement_leaves_one_report_to_plan_from(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    blueprint = examine(str(model_folder))
    deployment = Deployment(blueprint.config, EventLog(print), hellos={0: Hello(0, 1, "1", ())})
    sizing = Sizing(deployment, blueprint, Wishes(2 * GIB), "", Precautions())
    sizing.agree(own_gpus(20, provisional=True))
    agreed = sizing.agree(own_gpus(19))
    (path,) = blueprint.state_folder.iterdir()
    report = reports.load(path)
    assert report.outcome is None and plans.plan(report, report.wishes).kv_tokens == agreed.kv_tokens


def test_a_stored_report_of_version_2_opens_whole(tmp_path):
    stored = STORED.with_name("boot-report-v2.json")
    saved = json.loads(reports.save(reports.load(stored), tmp_path).read_text())
    assert holds(saved, json.loads(stored.read_text()) | {"version": reports.VERSION})
