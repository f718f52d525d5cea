"""Every hook target against the official wheels. Nothing is started."""

import json
import os
import shutil
import sys

import pytest

from tests.support import older_builds, vllm_builds
from tests.support.serve import run_tidegate
from tidegate.controller.cli import render

pytestmark = pytest.mark.engine


def doctor(*arguments, path=""):
    done = run_tidegate("doctor", *arguments, "--json", env={**os.environ, "PYTHONPATH": str(path)})
    (found,) = json.loads(done.stdout)["engines"]
    assert done.returncode == (0 if found["fits"] else 2)
    return found, [hook["problem"] for hook in found["hooks"] if hook["problem"]]


def test_the_official_sglang_wheel(sglang_python):
    found, problems = doctor("--python", sglang_python)
    assert (found["engine"], found["version"], problems) == ("sglang", "1.0.1", [])
    assert len(found["hooks"]) > 30


def test_the_official_vllm_wheel():
    found, problems = doctor("vllm", "--python", sys.executable, path=vllm_builds.OFFICIAL_SOURCES)
    assert (found["version"], found["native"], problems) == ("0.35.0", ["extensible KV"], [])


def test_an_older_vllm_lacks_extensible_kv_and_fits_all_the_same():
    found, problems = doctor("--python", vllm_builds.cpu_python())
    assert (found["version"], found["native"], problems) == ("0.32.0+cpu", [], [])


def test_a_fork_that_has_drifted_is_told_which_symbols(tmp_path):
    shutil.copytree(vllm_builds.OFFICIAL_SOURCES, tmp_path, dirs_exist_ok=True, copy_function=os.symlink)
    worker = tmp_path / "vllm/v1/worker/gpu_worker.py"
    source = worker.read_text()
    worker.unlink()
    worker.write_text(source.replace("self, max_model_len: int", "self, length: int"))
    found, (changed,) = doctor("vllm", path=tmp_path)
    assert "Worker.update_max_model_len has changed: it takes (self, length)" in changed
    assert (found["mode"], found["lacks"]) == ("guard", {"kv": changed, "probe": changed, "resize": changed})


@pytest.mark.parametrize(
    ("build", "mode", "lacks"),
    [
        ("sglang-0.5.20", "guard", {"kv", "probe", "holds", "resize"}),
        ("sglang-0.5.23", "guard", {"probe", "holds", "resize"}),
        ("vllm-0.26.0", "guard", {"probe", "resize"}),
        ("vllm-0.30.0", "manage", set()),
        ("vllm-0.31.0", "manage", set()),
    ],
)
def test_each_build_in_use_gets_a_mode(build, mode, lacks):
    found, _ = doctor("--python", sys.executable, path=older_builds.FOLDER / build)
    assert (found["fits"], found["mode"], set(found["lacks"])) == (True, mode, lacks)
    assert {"cap", "release", "knobs", "chunks"} <= set(found["levers"]) - lacks
    assert f"Mode    {mode}\nLevers  {', '.join(found['levers'])}" in render.doctor(found)


def test_a_build_with_no_way_into_its_ranks_gets_no_mode(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    found, _ = doctor("vllm", "--python", sys.executable, path=tmp_path)
    assert (found["fits"], found["mode"], found["levers"]) == (False, None, [])
    assert "cannot run" in render.doctor(found)


def test_an_interpreter_without_an_engine_is_refused():
    done = run_tidegate("doctor", "--python", sys.executable)
    assert done.returncode == 2 and "has no sglang installed" in done.stderr and "has no vllm" in done.stderr
