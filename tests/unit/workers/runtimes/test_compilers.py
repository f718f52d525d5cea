"""Real processes that compile, spin or are frozen, and what the stall watch makes of them."""

import contextlib
import shutil
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.support.samples import launch_spec
from tests.support.serve import eventually
from tidegate.adapters import compiling
from tidegate.workers.engines import ENGINES
from tidegate.workers.runtimes import compilers
from tidegate.workers.runtimes.process import kill_all

SPIN = "while :; do :; done"


@contextlib.contextmanager
def rank_running(script):
    with subprocess.Popen(["sh", "-c", script]) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            kill_all([*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)])


@pytest.mark.parametrize(
    ("script", "says_so", "compiles"),
    [
        (f"\"$0/nvcc\" -c '{SPIN}'; :", False, True),
        (SPIN, True, True),
        (SPIN, False, False),
        (f"\"$0/helper\" -c '{SPIN}'; :", False, False),
        ("\"$0/nvcc\" -c 'sleep 60; :'; :", False, False),
    ],
    ids=["in a child", "in the rank", "a spinning collective", "another busy child", "a compiler that hangs"],
)
def test_only_a_compiler_that_works_counts(script, says_so, compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(compilers, "LOOK_EVERY_S", 0.1)
    for name in ("nvcc", "helper"):
        shutil.copy(shutil.which("sh"), tmp_path / name)
    watch, sample = compilers.CompileWatch(), SimpleNamespace(pulse=7, compiling=says_so)
    with rank_running(script.replace("$0", str(tmp_path))) as rank:

        def compiling():
            return watch.ranks({3: rank.pid}, {3: sample})

        if compiles:
            assert eventually(compiling) == (3,)
            rank.suspend()
            eventually(lambda: not compiling())
        else:
            assert not any(compiling() or time.sleep(0.12) for _ in range(5))


def test_a_thread_in_tritons_compiler_is_seen_and_one_that_launches_a_kernel_is_not():
    def seen_from(name):
        space = {"seen": compiling.in_this_process}
        exec(compile(f"def {name}(): return seen()", "/site/triton/compiler/compiler.py", "exec"), space)
        return space[name]()

    assert seen_from("compile") and not seen_from("runner") and not compiling.in_this_process()


def test_the_engines_own_step_deadlines_come_after_ours(tmp_path):
    spec = launch_spec(boot_timeout_s=3600, stall_timeout_s=900)
    assert "--watchdog-timeout=4560" in ENGINES["sglang"].arguments(spec)
    assert ENGINES["vllm"].default_env(spec, tmp_path)["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] == "4560"
