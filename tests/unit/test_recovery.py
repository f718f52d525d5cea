"""The decisions of recovery: when a rank is stuck, what a failure was, and what the next launch or controller does."""

import dataclasses
import hashlib
import inspect
import typing
from types import SimpleNamespace

import psutil
import pytest

from tests.support.samples import GIB, launch_spec, own_gpus
from tests.support.serve import eventually
from tests.support.simulation import Simulation
from tidegate.adapters.messages import Message
from tidegate.adapters.rank import Rank
from tidegate.adapters.recorder import KEPT_STEPS, Recorder, Step, read_steps
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.errors import EngineFailure, Lost, Refusal, Stalled
from tidegate.controller.group import lack_of_memory
from tidegate.controller.preflight import examine
from tidegate.controller.processes.folder import RunFolder
from tidegate.controller.recovery import incidents, stalls
from tidegate.controller.recovery.journal import PROTOCOL, Booted, Journal
from tidegate.controller.recovery.memory import Memory
from tidegate.controller.tuner import RankMemory, Readings
from tidegate.workers import environments, node
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.launch import Launch
from tidegate.workers.spec import LaunchSpec, WorkerView
from tidegate.workers.worker import Worker


def watch_for(seconds, pulse_of, answers, times=None):
    """Two ranks under a deadline of 120 s. Returns the stall and its time, if there is one."""
    watch, asked = stalls.Watch(0), 0
    for now in times or range(seconds):
        samples = {rank: (SimpleNamespace(pulse=pulse_of(rank, now) + asked * answers), 0) for rank in (0, 1)}
        if isinstance(watch := stalls.judge(watch, now, samples, 120), stalls.Stall):
            return watch.rank, now
        asked += watch.ask_now
    return None


def test_neither_an_idle_engine_nor_a_slow_one_is_stuck():
    assert watch_for(1000, lambda rank, now: 7, answers=True) is None
    assert watch_for(1000, lambda rank, now: now // 110, answers=False) is None


def test_18_a_rank_that_stops_in_a_step_is_blamed_by_the_deadline():
    rank, when = watch_for(1000, lambda rank, now: min(now, 51 - rank), answers=False)
    assert rank == 1 and 170 <= when <= 174


def test_a_controller_that_was_suspended_asks_before_it_blames():
    assert watch_for(0, lambda rank, now: 7, answers=True, times=[0, 1, 5000, 5001, 5002]) is None


def test_a_held_engine_answers_and_one_that_lets_work_wait_does_not():
    sim = Simulation()
    rank = SimpleNamespace(governor=sim.governor, _use_logits_budget=id, _news=SimpleNamespace(set=int))

    def pulse_after(knobs, work_waits):
        Rank.apply(rank, knobs, work_waits)
        return sim.governor.latest().pulse

    held = dataclasses.replace(knobs := sim.governor.knobs, version=knobs.version + 2, hold=True)
    assert [pulse_after(*case) for case in [(knobs, False), (knobs, True), (held, True), (held, True)]] == [1, 1, 1, 2]


def test_18_reports_of_an_old_generation_are_ignored():
    sim = Simulation()
    stale = dataclasses.replace(sim.sample, headroom_bytes=-1)
    sim.deployment.journal.generation += 1
    sim.deployment.record([WorkerView({}, {0: (stale, 0)}, (), True, sim.deployment.generation - 1)])
    assert sim.deployment.samples()[0][0] == sim.sample


def test_the_recorder_keeps_the_last_steps_in_order(tmp_path):
    recorder, steps = Recorder(str(tmp_path / "steps")), [Step(n, 2048, 2048 * n, -n, 9) for n in range(21)]
    for step in steps:
        recorder.record(step)
    assert read_steps(str(tmp_path / "steps")) == tuple(steps[-KEPT_STEPS:]) and read_steps(str(tmp_path / "no")) == ()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (EngineFailure("rank 1: its process (pid 7) ended"), "died"),
        (EngineFailure("rank 1: its process (pid 7) ended", oom_killed=True), "out_of_memory"),
        (EngineFailure("rank 1: RuntimeError: CUDA error: out of memory"), "out_of_memory"),
        (Lost("the worker is lost\nIt was killed due to the node running low on memory"), "out_of_memory"),
        (Lost("the worker did not answer"), "lost"),
        (Stalled("it has made no progress"), "stalled"),
    ],
)
def test_a_failure_gets_its_cause(error, cause):
    assert incidents.cause_of(error) == cause


@pytest.mark.parametrize(("available_mib", "cause"), [(300, "out_of_memory"), (9000, "died")])
def test_26_a_rank_that_is_ended_on_a_host_with_no_memory_left_has_run_out(available_mib, cause, tmp_path, monkeypatch):
    """The memory is back by the time that the death is seen."""
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexec sleep 60\n")
    python.chmod(0o755)
    monkeypatch.setattr(environments, "find_python", lambda *_: python)
    readings = [available_mib << 20]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=readings[-1]))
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
    assert incidents.cause_of(EngineFailure(trouble.failure.cause, oom_killed=bool(lack))) == cause


def test_the_back_off_grows_to_a_bound():
    assert [incidents.back_off_s(n) for n in (1, 2, 3, 7, 8, 10_000)] == [0, 5, 10, 160, 300, 300]


def test_caution_halves_an_unpinned_chunk_and_gives_its_margin_up_step_by_step():
    def tries(caution, pinned=False, page_tokens=16):
        found = incidents.careful(Wishes(2 * GIB), own_gpus(9, page_tokens=page_tokens), caution, pinned)
        return [(wishes.max_chunk_tokens, round(wishes.floor_bytes / GIB, 1)) for wishes in found]

    assert tries(0) == [(2048, 2)] and tries(2) == [(512, 5.2), (512, 3.6), (512, 2)]
    assert tries(1, pinned=True)[0] == (2048, 3.6) and tries(3, page_tokens=768)[0][0] == 768


def test_a_launch_waits_while_memory_is_still_coming_back():
    readings = iter([GIB, 9 * GIB, 60 * GIB, 60 * GIB, 0])
    node.await_memory(readings.__next__, lambda seconds: None)
    assert list(readings) == [0]


def test_a_controller_that_adopts_under_pressure_does_not_start_at_full_speed():
    sim = Simulation()
    running = sim.steering.knobs.version
    sim.steering.resume(Readings({0: RankMemory(-GIB, GIB, 0)}))
    assert sim.steering.knobs.hold and sim.steering.knobs.version > running + 2


def test_workers_of_another_protocol_are_refused(model_folder, tmp_path):
    memo = {"protocol": PROTOCOL + 1, "settings": {}, "secrets": [], "journal": b"not for this release"}
    reservation = SimpleNamespace(recall=lambda key: (1, memo))
    with pytest.raises(Refusal, match=f"speak protocol {PROTOCOL + 1}, and this release speaks {PROTOCOL}"):
        Memory(Simulation().deployment, examine(str(model_folder)), reservation, RunFolder(tmp_path, 0)).restore()


def test_the_protocol_number_goes_up_when_what_it_covers_changes():
    shapes = {}

    def visit(kind):
        if (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")) and kind.__name__ not in shapes:
            hints = typing.get_type_hints(kind)
            shapes[kind.__name__] = [kind.__module__, *hints]
            list(map(visit, hints.values()))
        list(map(visit, typing.get_args(kind)))

    list(map(visit, [*Message.kinds.values(), Journal, Booted, LaunchSpec, WorkerView, NodeFacts]))
    calls = {name: [*inspect.signature(call).parameters] for name, call in vars(Worker).items() if name[0] != "_"}
    digest = hashlib.sha256(repr(sorted({**shapes, **calls}.items())).encode()).hexdigest()[:12]
    assert (PROTOCOL, digest) == (2, "df8fbfad964a"), "raise PROTOCOL, and put both here"
