"""A node's share of a standby, whose processes are modelled."""

import dataclasses
from types import SimpleNamespace

import pytest

from tests.support.samples import launch_spec
from tidegate.adapters.protocol.messages import Failure, Hello
from tidegate.workers.agent import standby
from tidegate.workers.runtimes.boot_record import BootRecord
from tidegate.workers.spec import LaunchError, Origin, Ports, Stage, Trouble, WorkerView

SERVING = SimpleNamespace(spec=launch_spec(log_path="engine-0.log", origin=Origin()), record=BootRecord())


class Launch:
    def __init__(self, spec):
        self.spec, self.questions, self.troubles = spec, {}, ()
        self.rank_server = SimpleNamespace(view=lambda serving: WorkerView(self.questions, {}, self.troubles, serving))
        self.check, self.without_secrets = lambda: None, lambda trouble: trouble


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, time_ns=lambda: 0)
    monkeypatch.setattr(standby, "time", clock)
    monkeypatch.setattr(standby, "Launch", Launch)
    return clock


def started(spec=SERVING.spec):
    return standby.Standby(standby.successor(spec, Ports(5, 6), shares_weights=True))


def test_its_imports_have_a_deadline_and_its_wait_after_them_has_none(clock):
    hung, waiting = started(), started()
    waiting.launch.questions = {0: Hello(0, 1, "1", ())}
    assert not hung.view().failure
    clock.now += SERVING.spec.boot_timeout_s + 1
    assert "boot_timeout_s has run out" in hung.view().failure
    assert (waiting.view().stage, waiting.view().failure) == (Stage.IMPORTED, "")


def test_it_has_run_out_of_memory_if_any_of_its_processes_says_so(clock):
    failed = started()
    failed.launch.troubles = (Trouble(0, Failure(None, "the engine ended")),)
    assert not failed.view().out_of_memory
    failed.launch.troubles += (Trouble(1, Failure(0, "no room", out_of_memory=True)),)
    assert failed.view().out_of_memory


@pytest.mark.parametrize(
    "change",
    [
        {"engine_args": ("--tool-call-parser=other", "--kv-cache-dtype", "fp8")},
        {"env": {"A": "1"}},
        {"context_tokens": 999},
        {"checks_answers": False},
        {"origin": Origin({"a file of the model": "new"})},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_ranks_do_not_boot_on_the_serving_generations_answers(clock, change):
    other = started(dataclasses.replace(SERVING.spec, **change))
    with pytest.raises(LaunchError, match="more changes than"):
        other.boot(SERVING, 300, 20)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"engine_args": ("--tool_call_parser", "other", "--chat-template=new.jinja", "--api-key", "a", "b")},
        {"origin": Origin(named_files="another template"), "needs_key": True, "stall_timeout_s": 7},
    ],
)
def test_the_same_ranks_behind_another_http_server_do(clock, change):
    with pytest.raises(LaunchError, match="cannot be resized"):  # so it has got as far as the record
        started(dataclasses.replace(SERVING.spec, **change)).boot(SERVING, 300, 20)
