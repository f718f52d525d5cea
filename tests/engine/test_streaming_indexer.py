"""The streaming indexer against SGLang's official wheel. Its CUDA kernels have stand-ins; Triton's are interpreted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripts import failed_cases
from tidegate.adapters import doctor
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.indexer import digests
from tidegate.adapters.sglang.indexer.adapter import SWITCH_VARIABLE, StreamingIndexer
from tidegate.adapters.sglang.logits import LogitsBudget

pytestmark = pytest.mark.engine


def test_it_selects_what_sglang_does_and_stays_within_the_budget(sglang_python):
    env = {"SGLANG_USE_CPU_ENGINE": "1", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    assert failed_cases(sglang_python, "tests.support.in_engine.indexer_on_cpu", **env) == {}


@pytest.fixture
def scoring(sglang_python, tmp_path, monkeypatch):
    """One file of a copy of the indexer's sources, which this process then takes for SGLang."""
    find = "import importlib.util; print(importlib.util.find_spec('sglang').origin)"
    site = Path(subprocess.check_output([sglang_python, "-c", find], text=True).strip()).parents[1]
    for name in {
        "sglang.__init__",
        "sglang.kernels.arch.__init__",
        *(target.module for target in digests.NEED.targets),
    }:
        file = Path(*name.split(".")).with_suffix(".py")
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(site / file, tmp_path / file)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("TIDEGATE_LAUNCHER_PID", "1")
    return Path(tmp_path, *digests.FULL.module.split(".")).with_suffix(".py")


def edit(path, old, new):
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


def reported(indexer, wanted=True):
    """The adapters that a rank with only this one would name to the controller."""
    stack = Stack(Settings("sglang", "cuda", "", (), None, 0))
    return {applied.name for applied in stack.complete(indexer.admit((digests.NEED,), wanted))[0]}


def doctors_problems():
    hooks = doctor.examine("sglang")["hooks"]
    return [hook["problem"] for hook in hooks if hook["adapter"] == "indexer" and hook["problem"]]


def test_comments_docstrings_and_annotations_are_no_drift(scoring):
    edit(scoring, "    lens = data.compress_lens\n", "    # A note.\n    lens = (\n        data.compress_lens\n    )\n")
    edit(scoring, "Request-local compressed positions", "Positions")
    edit(scoring, "    out: torch.Tensor,\n", "    out,\n")
    assert reported(StreamingIndexer(LogitsBudget())) == {"indexer"} and doctors_problems() == []


def test_an_engine_that_has_drifted_keeps_its_own_path(scoring, capsys):
    edit(scoring, "    lens = data.compress_lens\n", "    lens = data.compress_lens - 1\n")
    indexer = StreamingIndexer(budget := LogitsBudget())
    budget.set(1 << 20)
    assert reported(indexer) == set()
    assert indexer.hooks()[digests.FULL](lambda *args, **kwargs: (args, kwargs), 1, new=2) == ((1,), {"new": 2})
    (problem,) = doctors_problems()
    assert problem.startswith(f"{digests.FULL} has changed") and f"is not applied: {problem}" in capsys.readouterr().err


def test_it_can_be_switched_off(scoring, monkeypatch):
    assert reported(StreamingIndexer(LogitsBudget()), wanted=False) == set()
    monkeypatch.setenv(SWITCH_VARIABLE, "0")
    assert set(targets.NEEDS) - set(StreamingIndexer(LogitsBudget()).admit(targets.NEEDS, True)) == {digests.NEED}
