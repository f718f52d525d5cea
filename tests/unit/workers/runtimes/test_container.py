"""Real Podman containers, with a few lines of Python in place of an engine."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import containers
from tests.support.containers import IMAGE, Podman
from tests.support.samples import launch_spec
from tests.support.serve import eventually, run_tidegate
from tests.unit.conftest import LLAMA
from tests.unit.workers.runtimes.test_process import gone
from tidegate.controller.config.hand_tuning import take_over
from tidegate.controller.config.loading import parse_config
from tidegate.workers.inspection import inspect_node
from tidegate.workers.launch import Launch, engine_env
from tidegate.workers.runtimes.container import ImagePython
from tidegate.workers.runtimes.process import clear_engine
from tidegate.workers.runtimes.staging import Scratch
from tidegate.workers.spec import ContainerSpec, LaunchError

pytestmark = pytest.mark.engine  # Podman comes with `make test-setup`

# It ignores SIGTERM, and has a child that left its session.
STUBBORN = """
import signal, subprocess, time
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "300"], start_new_session=True)
print((segment := SharedMemory(create=True, size=4096)).name, flush=True)
time.sleep(300)
"""
WORKER = f"""
import pathlib, sys, time
from tests.unit.workers.runtimes.test_container import start
engine = start(pathlib.Path(sys.argv[1]), {STUBBORN!r}, *sys.argv[2:])
print(engine.handle.session, *engine.pids(), engine.output()[-1], flush=True)
time.sleep(300)
"""


@pytest.fixture(scope="module")
def store():
    with Podman() as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def podman(store, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", store.path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    yield store
    assert store.containers() == []


def image_python(folder, *args, image=IMAGE, env=None, model=None, python=None):
    return ImagePython(ContainerSpec(image, "podman", args), python, "cpu", env or {}, folder, model)


def start(folder, code, *args):
    engine = image_python(folder, *args).start(["-c", code], {}, Scratch(), folder / "log", str)
    eventually(engine.output)
    assert engine.pids(), engine.output()
    return engine


def tree(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def printed(python, code):
    done = python.run(["-c", code])
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("victims", "args"),
    [
        ("worker", ["--ipc=host", "--shm-size=1g"]),
        ("worker client lifeline", []),
        pytest.param("worker client", ["--pid=host", "--restart=always"], marks=pytest.mark.slow),
        pytest.param("worker frozen", [], marks=pytest.mark.slow),
    ],
)
def test_no_container_outlives_a_worker_that_is_killed(victims, args, podman, tmp_path):
    command = [sys.executable, "-c", WORKER, tmp_path, *args]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(containers.__file__).parents[2]
    ) as worker:
        client, init, segment = worker.stdout.readline().split()
        pids = tree(int(init))
        assert len(pids) >= 3 and Path("/dev/shm", segment).exists() == ("--ipc=host" in args)
        if "frozen" in victims:
            podman("pause", *podman.containers())
        if "client" in victims:
            (os.killpg if "lifeline" in victims else os.kill)(int(client), signal.SIGKILL)
        worker.kill()
    eventually(lambda: gone([*pids, int(client)]) and not podman.containers())
    assert not Path("/dev/shm", segment).exists()


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        ("container", "lost its container: `podman run` exited with status 137"),
        ("client", "lost its container: `podman run` was killed by signal 9"),
        ("engine", "was killed by signal 9"),
    ],
)
def test_a_death_is_noticed_and_the_rest_is_cleared(victim, message, podman, tmp_path):
    engine = start(tmp_path, STUBBORN)
    pids = tree(*engine.pids())
    assert engine.ending() is None
    if victim == "container":
        podman("kill", *podman.containers())
    else:
        os.kill(engine.handle.session if victim == "client" else pids[1], signal.SIGKILL)
    assert eventually(engine.ending).startswith(message)
    assert engine.kill() and gone(pids)


def test_a_drain_reaches_the_engine_as_sigterm(tmp_path):
    code = "import signal, sys; signal.signal(15, lambda *_: sys.exit(7)); print('up', flush=True); signal.pause()"
    engine = start(tmp_path, code)
    engine.terminate()
    assert eventually(engine.ending) == "exited with status 7" and engine.kill()


def test_another_worker_clears_the_container_of_a_lost_one(podman, tmp_path):
    engine = start(tmp_path, STUBBORN)
    pids = tree(*engine.pids())
    assert clear_engine(engine.handle) and gone(pids) and podman.containers() == []
    engine.kill()


@contextlib.contextmanager
def launched(podman, folder, launcher, *args, hook=b"", **changes):
    """From an image in which `launcher` stands in for SGLang's."""
    files = {"/fork/sglang/__init__.py": b"", "/fork/sglang/launch_server.py": launcher, "/fork/sitecustomize.py": hook}
    container = ContainerSpec(podman.make_image("localhost/fork:1", files, {"PYTHONPATH": "/fork"}), None, args)
    launch = Launch(launch_spec(container=container, log_path=str(folder / "log"), folder=str(folder), **changes))
    try:
        yield launch
    finally:
        assert launch.end()


def test_a_kill_for_the_containers_memory_limit_is_known_as_one(podman, tmp_path):
    hog = b"import time; time.sleep(1); held = b'x' * (1 << 30)"
    with launched(podman, tmp_path, hog, "--memory=200m", "--memory-swap=200m") as launch:
        (trouble,) = eventually(lambda: launch.view().troubles)
        assert "signal 9" in trouble.failure.cause and launch.view().oom_killed


def test_the_images_own_hook_runs_before_the_adapters_and_sees_that_it_is_off(podman, tmp_path):
    config = parse_config({"model": "some/model", "env": {"DSV41_PREFILL_EMPTY_CACHE_TOKENS": 0}})
    launcher = b"import sys; print('adapters:', 'tidegate.adapters.sglang.entry' in sys.modules)"
    env = config.env | take_over(config).engine_env
    with launched(podman, tmp_path, launcher, hook=containers.OWN_HOOK, env=env) as launch:
        eventually(lambda: len(launch.process.output()) > 1)
        assert launch.process.output() == ["the image's hook is off", "adapters: True"]


def test_the_images_variables_stay_and_few_of_the_hosts_come_in(podman, tmp_path, monkeypatch):
    image_env = {"PYTHONPATH": "/fork", "LD_LIBRARY_PATH": "/cuda", "KEPT": "image", "STATED": "image"}
    image = podman.make_image("localhost/variables:1", env=image_env)
    host = {"PYTHONPATH": "/host", "LD_LIBRARY_PATH": "/host", "KEPT": "host", "AWS_SECRET": "host", "NAMED": "host"}
    for name, value in (host | {"NCCL_IB_HCA": "mlx5", "NCCL_HOME": "/host", "HF_TOKEN": "hf_token"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "more.env").write_text("# a comment\nFILED=a=b\n")
    args = ("-e", "NAMED", "--env=GIVEN=a b", "--env-file", "more.env")
    env = engine_env(
        launch_spec(container=ContainerSpec(image, None, args), env={"STATED": "$(x)\n'"}, folder=str(tmp_path))
    )
    inside = json.loads(
        printed(
            image_python(tmp_path, *args, image=image, env=env), "import json, os; print(json.dumps(dict(os.environ)))"
        )
    )
    expected = {"LD_LIBRARY_PATH": "/cuda", "KEPT": "image", "STATED": "$(x)\n'", "NCCL_IB_HCA": "mlx5"}
    expected |= {"HF_TOKEN": "hf_token", "NAMED": "host", "GIVEN": "a b", "FILED": "a=b"}
    assert expected.items() <= inside.items() and not {"AWS_SECRET", "NCCL_HOME", "HF_HOME"} & inside.keys()
    assert inside["PYTHONPATH"].split(":")[1:] == ["/fork"] and inside["PATH"].endswith(f"{podman.engine_bin}:/usr/bin")


def test_any_user_reads_the_model_and_the_adapters_and_keeps_kernels_for_the_next_container(tmp_path):
    (snapshot := tmp_path / 'hub, "odd": name/snapshots/main').mkdir(parents=True)
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    (blobs / "1").write_text("weights")
    (snapshot / "model.bin").symlink_to("../../blobs/1")
    (tmp_path / "model").symlink_to(snapshot)
    python = image_python(tmp_path, "--user=4321", model=str(tmp_path / "model"), python="/usr/bin/python3")
    code = f"""
import os, pathlib, tidegate.adapters as adapters
model = pathlib.Path({python.path_of(str(tmp_path / "model"))!r})
kernel = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "k")
print((model / "model.bin").read_text(), *(os.statvfs(own).f_flag & os.ST_RDONLY for own in (model, adapters.__file__)))
print(kernel.exists())
kernel.mkdir(exist_ok=True)
"""
    assert [printed(python, code).split() for _ in range(2)] == [
        ["weights", "1", "1", there] for there in ("False", "True")
    ]


def test_a_cache_that_the_image_or_the_operator_has_stays_where_it_is(podman, tmp_path):
    files = {"/root/.triton/cache/kernel": b"1", "/cache/hf/hub/models--another--one/refs/main": b"1"}
    image = podman.make_image("localhost/warm:1", files, {"HF_HOME": "/cache/hf"})
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text("hf_token")
    code = (
        "import os; print(*map(os.environ.get, 'TRITON_CACHE_DIR CUDA_CACHE_PATH HF_HUB_CACHE HF_TOKEN_PATH'.split()))"
    )
    for args, expected in (
        (["-v", ".:/cache", "-v", ".:/root/.cache/sglang"], "None None None None"),
        ([], "None /tidegate/kernels/cuda_cache_path /tidegate/hub /tidegate/token"),
    ):
        assert printed(image_python(tmp_path, *args, image=image, model="some/model"), code) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"container": ContainerSpec("localhost/absent:1")}, "`podman pull localhost/absent:1`"),
        ({"container": ContainerSpec(IMAGE, "podman", ("--no-such=1",))}, "unknown flag: --no-such"),
        ({"container": ContainerSpec(IMAGE, "podman", ("--env-file=/absent",))}, "--env-file /absent: No such file"),
        ({"python": "/opt/absent"}, "cannot start /opt/absent in localhost/sglang-cpu:1"),
        ({"engine": "vllm"}, "python3 in localhost/sglang-cpu:1 has no vllm installed"),
        ({"model": "/absent"}, "/absent/config.json: No such file or directory (as the container sees it)"),
    ],
)
def test_the_preflight_looks_inside_the_image(changes, message, tmp_path):
    spec = launch_spec(**{"container": ContainerSpec(IMAGE, "podman"), "log_path": str(tmp_path / "log"), **changes})
    try:
        problems = inspect_node(spec, engine_env(spec)).problems
    except LaunchError as error:
        problems = [str(error)]
    assert message in "\n".join(problems)


def test_check_reads_a_model_that_is_only_in_the_image(podman, tmp_path):
    image = podman.make_image("localhost/baked:1", {"/baked/config.json": json.dumps(LLAMA).encode()})
    for model, message in (
        ("/baked", "does not divide the model's 32"),
        ("/other", f"{image} has no /other/config.json"),
    ):
        config = {"model": model, "container": {"image": image}, "parallel": {"tp": 3}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert message in run_tidegate("check", tmp_path / "config.json").stderr


def test_an_images_layers_go_by_its_files(podman, tmp_path):
    names = [
        podman.make_image(f"localhost/layers:{tag}", {"/file": text}) for tag, text in enumerate([b"a", b"a", b"b"])
    ]
    first, rebuilt, other = (image_python(tmp_path, image=name).image for name in names)
    assert first.id != rebuilt.id and first.layers == rebuilt.layers != other.layers


def test_the_bound_on_compilers_reaches_the_engine_and_the_operators_value_wins(podman, tmp_path):
    launcher = b"import os; print(os.environ['MAX_JOBS'], os.environ['TORCHINDUCTOR_COMPILE_THREADS'])"
    bounds = {"MAX_JOBS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "19"}
    with launched(podman, tmp_path, launcher, "-e", "MAX_JOBS=7", compiler_env=bounds) as launch:
        assert eventually(launch.process.output) == ["7 19"]
