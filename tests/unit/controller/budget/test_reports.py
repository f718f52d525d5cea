import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.samples import SAMPLES
from tests.support.serve import run_tidegate
from tidegate.controller.admin import views
from tidegate.controller.admin.client import as_json
from tidegate.controller.budget import plans, reports
from tidegate.controller.cli import render
from tidegate.controller.cli.main import app
from tidegate.controller.errors import Refusal

# As SGLang wrote it on an H100, with a backend whose buffers grow with the prefix, under a limit of 8 GiB.
STORED = SAMPLES / "boot-report-v1.json"


def plan(*flags):
    done = CliRunner().invoke(app, ["plan", str(STORED), "--json", *flags])
    answer = json.loads(done.stdout)
    assert done.exit_code == (0 if answer["fits"] else 2)
    return answer["budget"] or answer["problems"][0]


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def as_saved_again(path):
    """Steps that an old probe ran with a smaller logits budget are in no look-up, and are left out."""
    plain = json.loads(path.read_text())
    for probed in (offer["probed"] for offer in plain["offers"]):
        probed["measured"] = [step for step in probed["measured"] if not step["rung"]["logits_bytes"]]
        probed.pop("logits_bytes", None)
    return plain | {"version": reports.VERSION}


def test_a_stored_report_of_version_1_opens_whole(tmp_path):
    report = reports.load(STORED)
    saved = json.loads(reports.save(report, tmp_path).read_text())
    assert holds(saved, as_saved_again(STORED))
    assert plans.plan(report, report.request).kv_tokens == pytest.approx(report.outcome.kv_tokens, rel=0.02)


def test_plan_says_whether_a_context_chunk_or_floor_fits():
    same, longer, smaller = plan(), plan("--context", "128k"), plan("--chunk", "512")
    assert longer["context_tokens"] == 131072 and longer["kv_tokens"] < same["kv_tokens"] < smaller["kv_tokens"]
    assert {"name": "transient", "origin": "extrapolated"}.items() <= longer["ranks"][0]["items"][4].items()
    assert "short; a context of" in plan("--floor", "6GiB")
    assert 2048 < plan("--floor", "6GiB", "--context", "auto")["context_tokens"] < 65536
    assert "more than the model's 131,072" in plan("--context", "1m")
    assert "It fits" in CliRunner().invoke(app, ["plan", str(STORED)]).stdout
    assert "--chunk: 'big' is not" in run_tidegate("plan", STORED, "--chunk", "big").stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "not a boot report"),
        (lambda text: "[]", "not a boot report"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "reads reports up to version 3, not 4"),
        (lambda text: text.replace('"weights_bytes"', '"w"'), "damaged at offers.0.weights_bytes"),
        (
            lambda text: text.replace('"page_tokens": 1', '"page_tokens": 0'),
            "page_tokens: Input should be greater than 0",
        ),
    ],
)
def test_a_damaged_or_newer_report_is_refused_with_the_cause(tmp_path, damage, message):
    (tmp_path / "boot-1.json").write_text(damage(STORED.read_text()))
    with pytest.raises(Refusal, match=message):
        reports.load(tmp_path)


@pytest.mark.parametrize("name", ["boot-report-v2.json", "boot-report-v2-release-0.2.json"])
def test_a_stored_report_of_version_2_opens_whole(tmp_path, name):
    stored = SAMPLES / name
    saved = json.loads(reports.save(reports.load(stored), tmp_path).read_text())
    assert holds(saved, as_saved_again(stored))


def damaged(plain, values):
    """Each way to take one field out of it, or to give it one of those values. Of a list, only the last item."""
    for key in list(plain) if isinstance(plain, dict) else range(len(plain))[-1:]:
        kept = plain[key]
        if isinstance(kept, dict | list):
            yield from damaged(kept, values)
        for plain[key] in values:
            yield key
        del plain[key]
        yield key
        plain.insert(key, kept) if isinstance(plain, list) else plain.update({key: kept})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("boot-report-v1.json", ["text", 1e30]),
        pytest.param(
            "boot-report-v2.json", [None, "text", [], {}, True, -1, 0, 0.5, 1e-30, 2**31, 1e30], marks=pytest.mark.slow
        ),
    ],
)
def test_a_report_with_any_field_missing_or_wrong_is_planned_from_or_refused(tmp_path, name, values):
    plain, path, refusals = json.loads((SAMPLES / name).read_text()), tmp_path / "report.json", {}
    for key in damaged(plain, values):
        path.write_text(json.dumps(plain))
        try:
            report = reports.load(path)
            render.budget(as_json(views.budget(plans.plan(report, report.request), report)))
        except Refusal as refusal:
            refusals.setdefault(key, []).append(str(refusal))
    assert any("wishes.max_chunk_tokens: " in refusal for refusal in refusals["max_chunk_tokens"])


def test_a_name_that_is_too_long_is_refused():
    with pytest.raises(Refusal, match="File name too long"):
        reports.load(Path("x" * 5000))


def test_a_thousand_boots_leave_the_newest_reports_and_those_that_were_renamed(tmp_path):
    for number in range(999):
        (tmp_path / f"boot-20250101-000000-{number:06}.json").touch()
    (kept := tmp_path / "boot-0-known-good.json").touch()
    newest = reports.save(reports.load(STORED), tmp_path)
    left = sorted(set(tmp_path.iterdir()) - {kept})
    assert kept.exists() and len(left) == reports.KEPT_REPORTS and left[-1] == newest and "000950" in left[0].name
