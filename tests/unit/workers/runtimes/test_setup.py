"""`container.setup` in real Podman containers, with a few lines of Python in place of an engine."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.containers import IMAGE
from tests.support.samples import launch_spec
from tests.support.scripts import ROOT
from tests.support.serve import eventually, run_tidegate
from tests.unit.conftest import LLAMA
from tests.unit.workers.runtimes.test_container import podman, store, tree  # noqa: F401 (fixtures)
from tests.unit.workers.runtimes.test_process import gone
from tidegate.workers.agent.worker import Worker
from tidegate.workers.gateway.directions import EngineKeys
from tidegate.workers.inspection import inspect_node
from tidegate.workers.launch import Launch, engine_env
from tidegate.workers.runtimes.container import ImagePython
from tidegate.workers.runtimes.staging import Scratch
from tidegate.workers.spec import ContainerSpec

pytestmark = pytest.mark.engine  # Podman comes with `make test-setup`

SECRET = "hf_not_for_any_log"
FAILING = f"seq 30; echo $HF_TOKEN; API_KEY={SECRET[::-1]} sh -c 'exit 3'"
ENDLESS = "trap '' TERM; sleep 300 & touch /out/started; sleep 300"


def spec_with(folder, *setup, image=IMAGE, args=()):
    container = ContainerSpec(image, "podman", args, setup)
    return launch_spec(container=container, env={"HF_TOKEN": SECRET}, log_path=str(folder / "log"), folder=str(folder))


def test_commands_run_in_order_before_the_engine_with_its_variables_and_without_the_adapters(podman, tmp_path):  # noqa: F811
    image = podman.make_image("localhost/to-patch:1", {"/fork/sglang/__init__.py": b""}, {"PYTHONPATH": "/fork"})
    setup = [
        "echo 'print(\"patched\")' > sglang/launch_server.py; sleep 300 &",
        "[[ -s sglang/launch_server.py ]] && printf '%s %s' $PWD $HF_TOKEN >&2",
        'python3 -c \'import os, sys; print(os.environ["PYTHONPATH"], "tidegate" in sys.modules)\'',
    ]
    launch = Launch(spec_with(tmp_path, *setup, image=image, args=("--workdir=/fork",)))
    try:
        eventually(lambda: "patched" in launch.process.output() or launch.process.ending())
    finally:
        assert launch.end()
    assert (tmp_path / "log").read_text().splitlines() == ["/fork [secret]", "/fork False", "patched"]
    assert (tmp_path / "log").stat().st_mode & 0o777 == 0o600


def test_the_gateway_is_told_of_a_key_that_only_the_image_has(podman, tmp_path):  # noqa: F811
    image = podman.make_image("localhost/keyed:1", env={"VLLM_API_KEY": "baked=in"})
    spec, worker = dataclasses.replace(spec_with(tmp_path, image=image), engine="vllm", needs_key=True), Worker()
    assert worker.client_keys(spec) == EngineKeys(("baked=in",))
    try:
        worker.start(spec)
        assert worker.gateway.engine_keys == EngineKeys(("baked=in",), gateway_key="baked=in")
    finally:
        worker.close()


def test_a_command_that_fails_is_named_with_its_status_and_last_lines(podman, tmp_path):  # noqa: F811
    spec = spec_with(tmp_path, FAILING, "echo too far")
    expected = "\n  ".join(
        [
            f"container.setup: `{FAILING.replace(SECRET[::-1], '[secret]')}` exited with status 3",
            *map(str, range(22, 31)),
        ]
    )
    assert inspect_node(spec, engine_env(spec)).problems == (f"{expected}\n  [secret]",)
    launch = Launch(spec)
    try:
        (trouble,) = eventually(lambda: launch.view().troubles)
    finally:
        assert launch.end()
    assert trouble.failure.cause == f"the engine did not start: {expected}\n  [secret]"
    assert "too far" not in (tmp_path / "log").read_text()


def test_a_question_is_answered_after_the_setup_which_neither_reads_nor_garbles_it(tmp_path):
    container = ContainerSpec(IMAGE, "podman", (), ("cat; echo 'x: error: noise' | tee /tmp/made >&2",))
    done = ImagePython(container, None, "cpu", {}, tmp_path).run(
        ["-c", "print(input(), open('/tmp/made').read(1))"], "in"
    )
    assert (done.stdout, done.stderr) == ("in x\n", "")


def test_check_reads_a_model_that_the_setup_adds(tmp_path):
    setup = f"mkdir /made && echo '{json.dumps(LLAMA)}' > /made/config.json"
    config = {"model": "/made", "container": {"image": IMAGE, "setup": setup}, "parallel": {"tp": 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "does not divide the model's 32" in run_tidegate("check", tmp_path / "config.json").stderr


@pytest.mark.parametrize("drains", [True, False])
def test_a_stop_during_the_setup_leaves_no_process_and_starts_no_engine(drains, tmp_path):
    container = ContainerSpec(IMAGE, "podman", ("--pid=host", "-v", ".:/out"), (ENDLESS,))
    python = ImagePython(container, None, "cpu", {}, tmp_path)
    with Scratch() as scratch:
        engine = python.start(["-c", "open('/out/engine', 'w')"], {}, scratch, tmp_path / "log", str)
        eventually((tmp_path / "started").exists)
        pids = tree(*engine.pids())
        if drains:
            engine.terminate()
            eventually(engine.ending)
        assert engine.kill() and gone(pids) and not (tmp_path / "engine").exists()


def test_a_worker_that_is_killed_during_the_preflights_setup_leaves_no_container_or_folder(podman, tmp_path):  # noqa: F811
    code = f"""
import pathlib
from tidegate.workers.runtimes.container import ContainerSpec, ImagePython
container = ContainerSpec({IMAGE!r}, "podman", ("-v", ".:/out"), ({ENDLESS!r},))
ImagePython(container, None, "cpu", {{}}, pathlib.Path({str(tmp_path)!r})).run(["-c", ""])
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as worker:
        eventually((tmp_path / "started").exists)
        (client,) = psutil.Process(worker.pid).children()
        scratch = Path(client.cmdline()[-1]).parents[1]
        assert scratch.name.startswith("tidegate-") and scratch.exists()
        worker.kill()
    eventually(lambda: not scratch.exists() and not podman.containers())
