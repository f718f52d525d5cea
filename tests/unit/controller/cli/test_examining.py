"""`events`, `logs` and `report` on a real admin server and a real worker. A script stands in for the engine, and plain
calls for Ray's."""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.samples import KNOBS, launch_spec
from tests.support.serve import TIDEGATE, eventually, run_tidegate
from tidegate.adapters.protocol.messages import Go
from tidegate.controller.admin.server import admin_server
from tidegate.controller.cluster import group
from tidegate.controller.config.credentials import Credentials
from tidegate.controller.config.loading import parse_config
from tidegate.controller.errors import EngineFailure
from tidegate.controller.processes import wiring
from tidegate.controller.processes.recording import Recorder
from tidegate.controller.state import last_folders
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import History
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.event_file import EventFile
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.incidents import Incident
from tidegate.workers.agent.worker import Worker
from tidegate.workers.node.network import free_port
from tidegate.workers.runtimes import process, worker_log
from tidegate.workers.spec import Address, Layout

# It prints each file that it is given, and ends at one that is empty.
ENGINE = """
import pathlib, sys, time
while True:
    if (given := pathlib.Path("given")).exists():
        text = given.read_text()
        given.unlink()
        print(text or sys.exit(3), flush=True)
    time.sleep(0.01)
"""
SECRET, PROMPT = "hf_made-up-token", "the merger is on Friday"
CONFIG = {
    "model": "acme/tide",
    "env": {"HF_TOKEN": SECRET, "VLLM_API_KEY": "424242", "TEAM_AUTH": "opaque-value", "NCCL_DEBUG": "WARN"},
    "engine_args": ["--api-key", "515151", "--page-size", "16"],
    "container": {"image": "engine", "args": ["-e", "LOGIN=another-opaque-value"]},
}


class Deployment:
    def __init__(self, folder):
        self.folder, self.state, self.admin = folder, folder / "state", Address("127.0.0.1", free_port())
        self.worker, self.generation = Worker(), 0
        (folder / "sglang").mkdir()
        (folder / "sglang/__init__.py").touch()
        (folder / "sglang/launch_server.py").write_text(ENGINE)
        self.state.mkdir()
        actor = SimpleNamespace(call=SimpleNamespace(remote=lambda name, *given: getattr(self.worker, name)(*given)))
        self.actors = {0: actor}

    def launch(self):
        self.generation += 1
        env = {"PYTHONPATH": str(self.folder), "HF_TOKEN": SECRET}
        places = {"log_path": str(self.state / "engine-0.log"), "folder": str(self.folder)}
        self.worker.start(launch_spec(python=sys.executable, env=env, generation=self.generation, **places))

    def serve(self):
        self.worker.answer(self.generation, Go(KNOBS, 4096, ()))
        self.board.post(history=History("cpu", self.generation, has_served=True))

    def prints(self, *lines):
        (self.folder / "next").write_text("\n".join(lines))
        (self.folder / "next").rename(self.folder / "given")
        eventually(lambda: not lines or lines[-1] in self.worker.logs(1))

    def dies(self):
        """Return the failure, as the controller words it."""
        self.prints()
        eventually(lambda: self.worker.observe(self.generation).troubles)
        with pytest.raises(EngineFailure) as failure:
            self.group().check(lambda views: None, 0)
        return str(failure.value)

    def group(self):
        return group.Group(self.actors, ["192.0.2.1"], Layout(), self.generation, print)

    @contextlib.contextmanager
    def controller(self):
        self.board, commands = Board(wiring.identity(parse_config(CONFIG)), EventLog(print)), Commands()
        self.board.events.store_with(EventFile(self.state).append)
        self.recorder = Recorder(self.board, commands, self.state)
        commands.workers, commands.report = self.group(), self.recorder.report
        with admin_server(self.admin, Credentials(), self.board, commands, None):
            last_folders.remember(self.admin, self.state)
            yield

    def ends(self, error=""):
        self.board.enter("failed" if error else "stopping", error.partition("\n")[0])
        self.recorder.save(error)

    def cli(self, *arguments):
        return run_tidegate(*arguments, "--admin", self.admin, cwd=self.folder)


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(group, "gather", lambda calls, timeout_s: dict(calls))
    deployment = Deployment(tmp_path)
    deployment.launch()
    yield deployment
    deployment.worker.close()


def without_times(text):
    return [line.partition(" starts at ")[0] for line in text.splitlines()]


def test_the_log_spans_generations_and_a_failure_quotes_only_its_own(deployment):
    deployment.prints("torch.OutOfMemoryError: CUDA out of memory")
    deployment.launch()
    deployment.prints("loading")
    assert "memory" not in deployment.dies()
    expected = ["--- generation 1", "torch.OutOfMemoryError: CUDA out of memory", "--- generation 2", "loading"]
    with deployment.controller():
        assert without_times(deployment.cli("logs").stdout) == expected
    assert without_times((deployment.state / "engine-0.log").read_text()) == expected


def test_following_loses_and_repeats_no_line_through_a_restart_a_new_controller_a_new_worker_and_the_end(deployment):
    output = deployment.folder / "followed"

    def has_shown(line):
        return eventually(lambda: line in output.read_text())

    with output.open("w") as file, contextlib.ExitStack() as stack:
        with deployment.controller():
            deployment.prints("too old", "same", "same")
            command = [*TIDEGATE, "logs", "-f", "-n", "2", "--admin", str(deployment.admin)]
            follower = stack.enter_context(subprocess.Popen(command, stdout=file))
            stack.callback(follower.kill)
            has_shown("same")
            deployment.prints("same", "a")
            deployment.launch()
        deployment.prints("same", "b", "c")
        with deployment.controller():
            has_shown("c\n")
            deployment.worker.close()
            deployment.worker = Worker()
            deployment.launch()
            has_shown("generation 3")
        deployment.prints("last words")
        deployment.ends()
        has_shown("last words")
        follower.send_signal(signal.SIGINT)
        assert follower.wait(30) == 0
    lines = "same|same|same|a|--- generation 2|same|b|c|--- generation 3|last words"
    assert without_times(output.read_text()) == lines.split("|")


def test_a_reader_that_has_fallen_behind_is_told_how_far_and_catches_up_in_pages(deployment, monkeypatch):
    monkeypatch.setattr(worker_log, "PAGE_CHARS", 20_000)
    position = deployment.worker.read_log(1, None, ()).position
    deployment.prints(*(lines := [str(number) for number in range(process.KEPT_LINES + 5)]))
    first = deployment.worker.read_log(1, None, [position])
    second = deployment.worker.read_log(1, None, [first.position])
    assert (first.missed_lines, second.missed_lines) == (5, 0)
    assert second.lines and [*first.lines, *second.lines] == lines[5:]


def test_a_secret_is_not_cut_in_two_by_the_split_of_a_long_line(deployment):
    lengths = (process.MAX_LINE_CHARS, process.MAX_SPLIT_CHARS)
    deployment.prints(*("." * (length - 8) + SECRET + "." * 99 for length in lengths), "end")
    text = "".join(deployment.worker.logs(100))
    assert SECRET[:8] not in text and SECRET[8:] not in text and text.endswith("(cut)end")


def test_after_a_failed_first_boot_all_three_read_the_state_folder_and_say_so(deployment):
    with deployment.controller():
        deployment.prints("ValueError: no such kernel")
        deployment.ends(deployment.dies())
    (deployment.state / "engine-0.log").unlink()  # as for a worker on another node
    for command in (["events"], ["logs"], ["report", "-"]):
        done = deployment.cli(*command)
        assert "no such kernel" in done.stdout and f"has left in {deployment.state}" in done.stderr
    last_folders.forget(deployment.admin)
    assert "pass --state" in deployment.cli("events").stderr
    assert "no such kernel" in deployment.cli("logs", "--state", "state", "--rank", 0).stdout
    assert deployment.cli("report", "--state", "home").returncode == 2
    assert {path.stat().st_mode & 0o777 for path in deployment.state.iterdir()} == {0o600}


def test_a_report_has_what_a_bug_report_needs_and_no_secret_and_no_prompt(deployment):
    frame = '  File "/env/sglang/srt/managers/scheduler.py", line 7, in run_batch'
    with deployment.controller():
        deployment.prints(f"server_args=ServerArgs(api_key='424242', token='{SECRET}', page_size=16)", "loaded")
        deployment.serve()
        deployment.prints(
            f"Receive: obj=GenerateReqInput(text='{PROMPT * 2000}')", PROMPT, frame, f"KeyError: {PROMPT}"
        )
        failure = deployment.dies()
        incident = Incident(1, 1, "died", failure.partition("\n")[0])
        deployment.board.post(history=dataclasses.replace(deployment.board.snapshot.history, incidents=(incident,)))
        deployment.board.events.add("failure", f"generation 1 failed: {failure}")
        deployment.board.enter("restarting", f"{incident.message}; launching again")
        deployment.launch()
        deployment.prints("the second boot is whole")
        assert PROMPT in deployment.cli("events").stdout
        assert deployment.cli("report", "live.json").returncode == 0
        deployment.ends(failure)
    assert deployment.cli("report").returncode == 0
    for path in (deployment.folder / "live.json", *deployment.folder.glob("tidegate-report-*.json")):
        text = path.read_text()
        assert not [word for word in ("merger", "Friday", SECRET, "424242", "515151", "opaque") if word in text]
        report = json.loads(text)
        assert "commit" in report["versions"]["tidegate"] and report["config"]["env.NCCL_DEBUG"] == "WARN"
        assert report["config"]["engine_args"] == "--api-key [secret] --page-size 16"
        assert report["status"]["failures"][0]["message"].endswith("status 3; last error: KeyError: [left out]")
        (node,) = report["nodes"]
        assert node["memory_bytes"]["MemTotal"] and "page_size=16" in node["log"][1]
        assert frame in node["log"] and node["log"][-1] == "the second boot is whole"
    assert path.name != "live.json"


def test_after_a_power_cut_what_came_after_the_last_post_mortem_is_there_too(deployment):
    with deployment.controller():
        deployment.serve()
        deployment.recorder.save()
        deployment.board.events.add("tuner", "holding prefills")
        deployment.prints(f"ValueError: {PROMPT}")
    eventually(lambda: PROMPT in deployment.cli("logs").stdout)
    report = json.loads(deployment.cli("report", "-").stdout)
    assert report["later_events"][0]["message"] == "holding prefills"
    assert report["later_logs"]["engine-0.log"][-1] == "ValueError: [left out]"


def test_a_lost_worker_leaves_what_it_last_gave(deployment):
    with deployment.controller():
        deployment.prints("still here")
        deployment.recorder.save()
        deployment.actors.clear()
        assert "has not answered" in deployment.cli("logs").stderr
        deployment.ends("worker 0 is lost")
    assert "still here" in deployment.cli("logs").stdout


def test_a_post_mortem_that_cannot_be_made_is_one_warning_and_an_earlier_one_does_not_pass_for_it(deployment):
    with deployment.controller():
        deployment.ends("an earlier deployment has failed")
    with deployment.controller():
        deployment.worker.record = None
        deployment.recorder.save()
        deployment.recorder.save()
        assert [event.kind for event in deployment.board.events.all()] == ["warning"]
    assert "error" not in json.loads(deployment.cli("report", "-").stdout)
