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
    (result,) = json.loads(done.stdout)["engines"]
    assert done.returncode == (0 if result["fits"] else 2)
    return result, [hook["problem"] for hook in result["hooks"] if hook["problem"]]


def test_the_official_sglang_wheel(sglang_python):
    result, problems = doctor("--python", sglang_python)
    assert (result["engine"], result["version"], problems) == ("sglang", "1.0.1", [])
    assert len(result["hooks"]) > 30


def test_the_official_vllm_wheel():
    result, problems = doctor("vllm", "--python", sys.executable, path=vllm_builds.OFFICIAL_SOURCES)
    assert (result["version"], result["native"], problems) == ("0.35.0", ["extensible KV"], [])


def test_an_older_vllm_lacks_extensible_kv_and_fits_all_the_same():
    result, problems = doctor("--python", vllm_builds.cpu_python())
    assert (result["version"], result["native"], problems) == ("0.32.0+cpu", [], [])


def test_a_fork_that_has_drifted_is_told_which_symbols(tmp_path):
    shutil.copytree(vllm_builds.OFFICIAL_SOURCES, tmp_path, dirs_exist_ok=True, copy_function=os.symlink)
    worker = tmp_path / "vllm/v1/worker/gpu_worker.py"
    source = worker.read_text()
    worker.unlink()
    worker.write_text(source.replace("self, max_model_len: int", "self, length: int"))
    result, (changed,) = doctor("vllm", path=tmp_path)
    assert "Worker.update_max_model_len has changed: it takes (self, length)" in changed
    assert (result["mode"], result["lacks"]) == ("guard", {"kv": changed, "probe": changed, "resize": changed})


@pytest.mark.parametrize(
    ("build", "mode", "lacks"),
    [
        ("sglang-0.5.20", "guard", {"kv", "probe", "holds", "resize", "ordering"}),
        ("sglang-0.5.23", "guard", {"probe", "holds", "resize", "ordering"}),
        ("vllm-0.26.0", "guard", {"probe", "resize"}),
        ("vllm-0.30.0", "manage", set()),
        ("vllm-0.31.0", "manage", set()),
    ],
)
def test_each_build_in_use_gets_a_mode(build, mode, lacks):
    result, _ = doctor("--python", sys.executable, path=older_builds.FOLDER / build)
    assert (result["fits"], result["mode"], set(result["lacks"])) == (True, mode, lacks)
    assert {"cap", "release", "knobs", "chunks"} <= set(result["levers"]) - lacks
    assert f"Mode    {mode}\nLevers  {', '.join(result['levers'])}" in render.doctor(result)


def test_a_build_with_no_way_into_its_ranks_gets_no_mode(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    result, _ = doctor("vllm", "--python", sys.executable, path=tmp_path)
    assert (result["fits"], result["mode"], result["levers"]) == (False, None, [])
    assert "cannot run" in render.doctor(result)


def test_an_interpreter_without_an_engine_is_refused():
    done = run_tidegate("doctor", "--python", sys.executable)
    assert done.returncode == 2 and "has no sglang installed" in done.stderr and "has no vllm" in done.stderr
