"""`check` puts `engine_args` through the real engines' parsers."""

import json
import sys

import pytest

from tests.support import vllm_builds
from tests.support.serve import run_tidegate

pytestmark = pytest.mark.engine


@pytest.fixture
def check(tiny_llama, tmp_path):
    def checked(engine, python, engine_args, **more):
        config = {"model": tiny_llama, "engine": engine, "python": python, "engine_args": engine_args, **more}
        (path := tmp_path / "c.json").write_text(json.dumps(config))
        done = run_tidegate("check", path, "--json")
        result = json.loads(done.stdout)
        assert done.returncode == (0 if result["ok"] else 2)
        return result["problems"], result["notes"]

    return checked


def test_sglang_names_an_unknown_flag_and_no_secret(check, sglang_python):
    problems, _ = check("sglang", sglang_python, "--trust-remote-code --apii-key sk-hidden")
    assert problems == ["engine_args: sglang refuses them: unrecognized arguments: --apii-key [secret]"]


@pytest.mark.slow
def test_sglang_takes_its_own_flags(check, sglang_python):
    assert check("sglang", sglang_python, "--trust-remote --kv-cache-dtype=auto --tp 1") == ([], [])


@pytest.mark.slow
def test_vllm_takes_its_dotted_flags_and_names_a_bad_value(check):
    python = vllm_builds.cpu_python()
    assert check("vllm", python, "--enforce_eager --compilation-config.mode 0") == ([], [])
    (problem,), _ = check("vllm", python, "--max-num-seqs many")
    assert "vllm refuses them: argument --max-num-seqs" in problem and "many" in problem


def test_an_engine_that_is_absent_or_cannot_be_imported_is_only_a_note(check):
    problems, (note,) = check("vllm", "/only/on/the/nodes/python", "--anything")
    assert not problems and "has not checked engine_args" in note
    problems, (note,) = check(
        "vllm", sys.executable, "--anything", env={"PYTHONPATH": str(vllm_builds.OFFICIAL_SOURCES)}
    )
    assert not problems and "vllm's parser does not run" in note and "ModuleNotFoundError" in note
