"""Why an engine has ended."""

import dataclasses
import errno
from types import SimpleNamespace

import pytest

from tests.support.samples import GIB, KNOBS, launch_spec, reading, write_files
from tests.support.serve import eventually
from tidegate.adapters.memory.admission import for_step
from tidegate.adapters.memory.exhaustion import is_out_of_memory
from tidegate.adapters.memory.table import Row
from tidegate.adapters.patching.misfits import points_to_a_fork
from tidegate.adapters.protocol.messages import Counts, Failure, Sample
from tidegate.controller.cluster.causes import (
    first_failure,
    lack_of_memory,
    last_error,
    output_says_out_of_memory,
    ran_out,
)
from tidegate.controller.errors import EngineFailure
from tidegate.controller.state import incidents
from tidegate.controller.state.incidents import DIED, cause_of
from tidegate.workers.engines import environments
from tidegate.workers.launch import Launch
from tidegate.workers.node.oom import OomWatch
from tidegate.workers.spec import Trouble, WorkerView


@pytest.mark.parametrize(("available_mib", "cause"), [(300, "out_of_memory"), (9000, "died")])
def test_a_rank_that_is_ended_on_a_host_with_no_memory_left_has_run_out(available_mib, cause, tmp_path, monkeypatch):
    """The memory is back by the time that the death is seen."""
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexec sleep 60\n")
    python.chmod(0o755)
    monkeypatch.setattr(environments, "find_python", lambda *_: python)
    readings = [available_mib << 20]
    monkeypatch.setattr("tidegate.workers.node.oom.driver_pool", lambda: SimpleNamespace(available_bytes=readings[-1]))
    launch = Launch(launch_spec(log_path=str(tmp_path / "log"), floor_bytes=2 * GIB))
    try:
        assert not launch.view().troubles
        launch.process.terminate()
        readings.append(100 * GIB)
        (trouble,) = eventually(lambda: launch.view().troubles)
        lack = lack_of_memory(launch.view(), trouble.failure)
    finally:
        launch.end()
    assert "signal 15" in trouble.failure.cause and ("300 MiB available" in lack) == (cause == "out_of_memory")
    assert incidents.cause_of(EngineFailure(trouble.failure.cause, out_of_memory=bool(lack))) == cause


def chained(first):
    error = RuntimeError("the step failed")
    error.__context__ = first
    return error


@pytest.mark.parametrize(
    ("error", "available_gib", "known"),
    [
        (RuntimeError("NCCL error: unhandled system error"), 0.01, True),
        (RuntimeError("NCCL error: unhandled system error"), 3, False),
        (chained(type("OutOfMemoryError", (RuntimeError,), {})()), 3, True),
        (chained(OSError(errno.ENOMEM, "Nicht genug Speicher")), 3, True),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), 3, True),
    ],
)
def test_the_rank_knows_that_it_has_run_out_whatever_the_error_says(error, available_gib, known):
    assert is_out_of_memory(error, reading(available_gib)) == known


@pytest.mark.parametrize(("available_gib", "age_s", "known"), [(0.1, 1, True), (0.9, 1, False), (0.1, 60, False)])
def test_a_death_right_after_a_reading_far_under_the_floor_is_for_memory_and_comes_first(available_gib, age_s, known):
    sample = Sample(reading(available_gib), 0, 0, 0, 0, KNOBS, 0, Counts())
    views = {
        0: WorkerView({}, {}, (Trouble(1, Failure(0, "its peer is gone", "Traceback")),), True),
        1: WorkerView({}, {1: (sample, age_s)}, (Trouble(2, Failure(1, "error 719", "Traceback")),), False),
    }
    index, failure = first_failure(views)
    assert (index, ran_out(views[index], failure)) == (known, known)


@pytest.mark.parametrize(("counter", "killed"), [("sys/fs/cgroup/engine/memory.events", True), ("proc/vmstat", False)])
def test_only_a_kill_in_the_engines_own_cgroup_counts(tmp_path, counter, killed):
    counters = dict.fromkeys(("sys/fs/cgroup/engine/memory.events", "proc/vmstat"), "oom 3\noom_kill 3\n")
    write_files(tmp_path, {"proc/7/cgroup": "0::/engine\n", **counters})
    (watch := OomWatch(0, tmp_path)).look([7], healthy=True)
    assert not watch.killed
    write_files(tmp_path, {counter: "oom 4\noom_kill 4\n"})
    watch.look([7], healthy=False)
    assert watch.killed == killed


@pytest.mark.parametrize(
    ("output", "error", "shown"),
    [
        (["usage: serve [-h]", *["  [--flag X]"] * 200, "serve: error: no such flag"], "no such flag", 1),
        (["Traceback", "KeyError: 1", "(APIServer pid=7) ValueError: too long", "bye"], "ValueError: too long", 4),
        (["[TP0] torch.OutOfMemoryError: CUDA"], "torch.OutOfMemoryError: CUDA", 1),
        (["Loading: 40%"] * 50, "", 30),
    ],
)
def test_the_engines_own_error_is_found_and_its_usage_text_is_not_shown(output, error, shown):
    last, lines = last_error(output)
    assert (last, list(lines)) == (error, output[-shown:])


def test_a_gpu_that_is_full_of_the_ranks_own_cache_has_not_run_out():
    assert not is_out_of_memory(AssertionError(), dataclasses.replace(reading(0), allocated_bytes=GIB))


@pytest.mark.parametrize("before", ["why do I get ", "[rank0] ", "(EngineCore pid=7) ", "a.cu:3: error: ", "\n"])
def test_a_logged_prompt_that_says_out_of_memory_is_no_cause(before):
    error = "torch.OutOfMemoryError: CUDA out of memory"
    logged = [f"(APIServer pid=5) INFO 01-02 10:00:00 [logger.py:49] Received request 7: prompt: '{before}{error}?'"]
    assert output_says_out_of_memory([error]) and not output_says_out_of_memory(logged)
    assert cause_of(EngineFailure(f"it was killed; last error: {last_error(logged)[0]}")) == DIED


def test_a_type_error_in_code_that_never_touches_the_engine_is_not_taken_for_a_fork():
    with pytest.raises(TypeError) as in_tidegate:
        Row(None)
    with pytest.raises(TypeError) as in_the_standard_library:
        for_step(SimpleNamespace(logprobs_limits=(1,)), logprobs=True)
    with pytest.raises(TypeError) as in_the_engine:
        len(None)
    assert not points_to_a_fork(in_tidegate.value) and not points_to_a_fork(in_the_standard_library.value)
    assert points_to_a_fork(in_the_engine.value)
