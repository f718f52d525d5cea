"""Supervision, with a shell in place of an engine."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.serve import eventually
from tidegate.workers.runtimes import reaper
from tidegate.workers.runtimes.process import EngineProcess, clear_engine

# A child that ignores SIGTERM, and an orphan.
STUBBORN = "(trap '' TERM; exec sleep 300) & echo $!; (sleep 300 & echo $!); wait"


def gone(pids):
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_kill_ends_children_orphans_and_those_that_left_the_session(tmp_path):
    engine = EngineProcess(
        ["sh", "-c", f"setsid sleep 300 & echo $!; {STUBBORN}"], os.environ, tmp_path, tmp_path / "log"
    )
    eventually(lambda: len(engine.output()) == 3)
    pids = list(map(int, engine.output()))
    assert not gone(pids) and engine.ending() is None
    engine.kill()
    assert gone(pids) and "signal 9" in engine.ending()


def test_the_tree_dies_with_a_worker_that_is_killed(tmp_path):
    worker_code = f"""
import os, pathlib, time
from tidegate.workers.runtimes.process import EngineProcess
command = ["sh", "-c", "setsid sleep 300 & echo $!; " + {STUBBORN!r}]
engine = EngineProcess(command, os.environ, pathlib.Path(), pathlib.Path("log"))
while len(engine.output()) < 3:
    time.sleep(0.01)
print(*engine.output(), flush=True)
time.sleep(300)
"""
    with subprocess.Popen([sys.executable, "-c", worker_code], cwd=tmp_path, stdout=subprocess.PIPE) as worker:
        pids = list(map(int, worker.stdout.readline().split()))
        assert len(pids) == 3 and not gone(pids)
        worker.kill()
    eventually(lambda: gone(pids))


def test_output_is_kept_whatever_its_bytes_and_words_stay_words(tmp_path):
    command = ["sh", "-c", r'printf "%s \377 100%%s\n" "$0" >&2; exit 3', "$(date); a b"]
    engine = EngineProcess(command, os.environ, tmp_path, tmp_path / "logs/engine.log")
    assert eventually(engine.ending) == "exited with status 3"
    engine.kill()
    assert engine.output() == (tmp_path / "logs/engine.log").read_text().splitlines() == ["$(date); a b \ufffd 100%s"]


def test_what_a_lost_worker_left_is_cleared_but_never_a_stranger_with_its_number(tmp_path):
    engine = EngineProcess(["sh", "-c", STUBBORN], os.environ, tmp_path, tmp_path / "log")
    eventually(lambda: len(engine.output()) == 2)
    pids = list(map(int, engine.output()))
    for other in ({"host": "rebooted"}, {"started_ticks": 1}):
        assert clear_engine(dataclasses.replace(engine.handle, **other)) and not gone(pids)
    assert clear_engine(engine.handle) and gone(pids)
    engine.kill()


def test_a_kill_removes_the_engines_shared_memory_and_no_other_file_there(tmp_path):
    code = """
import mmap, sys, time
from multiprocessing.shared_memory import SharedMemory
segment, file = SharedMemory(create=True, size=4096), open(sys.argv[1], "r+b")
weights = mmap.mmap(file.fileno(), 0)
print(segment.name, flush=True)
time.sleep(300)
"""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as weights:
        weights.truncate(4096)
        engine = EngineProcess([sys.executable, "-c", code, weights.name], os.environ, tmp_path, tmp_path / "log")
        segment = Path("/dev/shm", eventually(engine.output)[0])
        assert segment.exists()
        engine.kill()
        assert Path(weights.name).exists() and not segment.exists()


def test_the_semaphores_of_an_engine_that_has_killed_itself_are_removed_and_no_others(tmp_path):
    code = f"""{reaper.NAME_SEMAPHORES}
import multiprocessing, sys, time
lock = multiprocessing.get_context("spawn").Lock()
print(lock._semlock.name.lstrip("/"), flush=True)
os.killpg(0, 9) if sys.argv[1] == "dead" else time.sleep(300)
"""
    dead, living = engines = [
        EngineProcess([sys.executable, "-c", code, name], os.environ, tmp_path, tmp_path / name)
        for name in ("dead", "living")
    ]
    paths = [Path("/dev/shm", f"sem.{eventually(engine.output)[0]}") for engine in engines]
    eventually(dead.ending)
    assert paths[0].exists() and dead.kill()
    assert [path.exists() for path in paths] == [False, True]
    living.kill()


@pytest.mark.parametrize("is_asked", [True, False], ids=["it is asked to", "it crashes"])
def test_an_engine_that_ends_itself_leaves_no_shared_memory(tmp_path, is_asked):
    code = """
import mmap, os, time
with open(f"/dev/shm/sglang_loads_{os.getpid()}.shm", "w+b") as file:
    file.truncate(4096)
    mapped = mmap.mmap(file.fileno(), 4096)
print(file.name, flush=True)
time.sleep(300)
"""
    engine = EngineProcess([sys.executable, "-c", code], os.environ, tmp_path, tmp_path / "log")
    segment = Path(eventually(engine.output)[0])
    if is_asked:
        engine.terminate()
    else:
        assert engine.ending() is None
        psutil.Process(engine.handle.session).kill()
    eventually(engine.ending)
    assert engine.kill() and not segment.exists()
