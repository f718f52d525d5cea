"""The command line for Docker and Podman. No container starts here."""

import dataclasses
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.workers.runtimes.clients import Client
from tidegate.workers.runtimes.mounts import in_place, storage
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.runtimes.run_line import Node, gpu_env, named_gpus, run_flags
from tidegate.workers.spec import Image

IMAGE = Image("id", "amd64", ())
DOCKER, PODMAN = Client("docker", False, True, IMAGE), Client("podman", True, False, IMAGE)
NODE = Node(gpus=("2", "3"), infiniband=True, memory_bytes=1 << 37, hard_limits={"memlock": 8192, "stack": -1})


def args_of(line):
    return read_args(shlex.split(line), Path("/config"))


def flags(line="", client=DOCKER, env=None, mounts=(), **node):
    return run_flags(client, dataclasses.replace(NODE, **node), args_of(line), env or {}, mounts)


def starting(start, words):
    return [word for word in words if word.startswith(start)]


def test_an_engine_gets_what_it_needs_and_no_secret_is_on_the_line():
    words = flags("-e OWN_KEY=hunter2", env={"HF_TOKEN": "hunter2"}, mounts=[in_place(Path("/a,b"), read_only=True)])
    needed = ["--rm", "--pull=never", "--network=host", f"--shm-size={1 << 37}", "--ulimit=memlock=-1:-1"]
    needed += [
        "--cap-add=IPC_LOCK",
        "--device=/dev/infiniband",
        '--mount=type=bind,"source=/a,b","target=/a,b",readonly',
    ]
    assert set(needed) <= set(words) and "hunter2" not in str(words)
    assert not starting(("--device", "--gpus"), flags("--gpus all", gpus=(), infiniband=False))


@pytest.mark.parametrize(
    ("line", "env", "chosen", "visible"),
    [
        ("", {}, "2,3", None),
        ("--gpus 2", {}, "2,3", None),
        ("--gpus all", {}, "all", "2,3"),
        ("--privileged", {}, "all", "2,3"),
        ("""--gpus '"device=0,GPU-1f"'""", {}, "0,GPU-1f", None),
        ("", {"NVIDIA_VISIBLE_DEVICES": "4,5"}, "4,5", None),
        ("", {"CUDA_VISIBLE_DEVICES": "6,7"}, "all", "6,7"),
    ],
)
def test_only_the_workers_gpus_unless_the_operator_chooses(line, env, chosen, visible):
    assert starting("--gpus", flags(line, env=env)) == [
        "--gpus=all" if chosen == "all" else f'--gpus="device={chosen}"'
    ]
    podman = starting(("--gpus", "--device=nvidia"), flags(line, PODMAN, env))
    assert podman == [f"--device=nvidia.com/gpu={gpu}" for gpu in chosen.split(",")]
    assert (gpu_env(NODE, args_of(line), env) | env).get("CUDA_VISIBLE_DEVICES") == visible


@pytest.mark.parametrize(
    ("line", "start", "left"),
    [
        ("--shm-size 8g", "--shm", ["--shm-size=8g"]),
        ("--ipc host --shm-size 8g", ("--shm", "--ipc"), ["--ipc=host"]),
        ("-v /dev/shm:/dev/shm", "--shm", []),
        ("--ulimit memlock=64", "--ulimit", ["--ulimit=memlock=64"]),
        ("--pids-limit 9", "--pids", ["--pids-limit=9"]),
        ("--device /dev/infiniband/uverbs0", "--device", ["--device=/dev/infiniband/uverbs0"]),
        ("--device nvidia.com/gpu=1", ("--gpus", "--device=nvidia"), ["--device=nvidia.com/gpu=1"]),
        ("--gpus device=1,capabilities=compute", "--gpus", ["--gpus=device=1,capabilities=compute"]),
        ("-v/elsewhere:/model/", ("--volume", "--mount"), ["--volume=/elsewhere:/model/"]),
        ("-v ./m:/m -v named:/n", "--volume", ["--volume=/config/m:/m", "--volume=named:/n"]),
        ("--memory-swap -1 -itm4g", "--memory", ["--memory-swap=-1", "--memory=4g"]),
    ],
)
def test_the_operators_args_win(line, start, left):
    assert starting(start, flags(line, mounts=[in_place(Path("/model"))])) == left


def test_a_runtime_without_root_asks_for_no_more_than_it_may():
    assert starting("--ulimit", flags(client=PODMAN)) == ["--ulimit=memlock=8192:8192"]
    words = flags("--ulimit memlock=64:-1 --ulimit stack=67108864", PODMAN)
    assert starting("--ulimit", words) == ["--ulimit=memlock=64:8192", "--ulimit=stack=67108864"]


def test_what_is_tidegates_own_business_is_left_out():
    line = "-itd --rm --name mine --restart=always -p 80:8000 -P --net host --entrypoint= --pull always"
    assert flags(line) == flags() and not args_of(line).problems
    assert [note.split()[1] for note in args_of(line).notes] == [
        "--name",
        "--restart",
        "--publish",
        "--publish-all",
        "--pull",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--entrypoint bash", "set `python`"),
        ("--network bridge", "need the host's network"),
        ("--privileged vllm/vllm-openai", "'vllm/vllm-openai' is no flag"),
        ("'--ipc host'", "each value as a word"),
        ("--user --privileged", "--user needs a value"),
        ("-v /models:models", "no absolute path in the container"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    (problem,) = args_of(line).problems
    assert message in problem


@given(st.lists(st.sampled_from(["-v", "-itd", "--mount", "--gpus", "--ulimit", "-e", "--"]) | st.text('-=,:/"a1\n')))
def test_no_word_of_the_operators_can_be_taken_for_the_image(words):
    if not (args := read_args(words, Path("/"))).problems:
        assert all(word.startswith("--") and word != "--" for word in run_flags(DOCKER, NODE, args, {}, ()))


@pytest.mark.skipif(not shutil.which("docker"), reason="needs Docker's client, though no daemon")
def test_dockers_own_client_takes_the_line(tmp_path):
    """It reads its flags before it looks for the daemon."""
    line = flags(mounts=[in_place(Path('/a,"b'), True)], infiniband=False)  # it asks the daemon about --device
    command = ["docker", f"--host=unix://{tmp_path}/no-daemon", "run", *line]
    good, bad = (
        subprocess.run([*command, *more, "image"], capture_output=True, text=True).stderr
        for more in ([], ["--mount=type=bind,source=/a,b,target=/a"])
    )
    assert "no-daemon" in good and "no-daemon" not in bad


@pytest.mark.parametrize(("line", "env"), [("--gpus device=4,5", {}), ("", {"NVIDIA_VISIBLE_DEVICES": "4,5"})])
def test_a_privileged_container_is_kept_on_the_gpus_that_were_named(line, env):
    assert gpu_env(NODE, args_of(f"--privileged {line}"), env) == {"CUDA_VISIBLE_DEVICES": "4,5"}
    assert gpu_env(NODE, args_of(line), env) == {}


def test_log_options_go_only_with_the_operators_own_driver():
    assert starting("--log", flags("--log-opt max-size=1m")) == ["--log-driver=none"]
    assert len(starting("--log", flags("--log-driver local --log-opt max-size=1m"))) == 2


@pytest.mark.parametrize("folder", ["/srv/12:30", "/srv/a,b"])
@pytest.mark.parametrize("line", ["-v ./m:/m:ro", "--mount type=bind,source=./m,target=/m,readonly"])
def test_a_relative_source_is_found_in_a_folder_of_any_name(folder, line):
    args = read_args(line.split(), Path(folder))
    assert args.on_host("/m") == Path(folder, "m") and str(args.options[0]).endswith((":ro", ",readonly"))


def test_a_hub_cache_of_the_operators_choice_keeps_the_users_token(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "token").touch()
    (hub := tmp_path / "elsewhere").mkdir()
    stored = storage("org/model", args_of(""), {"HF_HUB_CACHE": str(hub)}, "image")
    assert {hub, tmp_path / "token"} <= {mount.source for mount in stored.mounts}
    assert "HF_HUB_CACHE" not in stored.caches


@pytest.mark.parametrize(
    ("line", "env", "gpus"),
    [
        (None, {"CUDA_VISIBLE_DEVICES": "3, 1", "NVIDIA_VISIBLE_DEVICES": "0"}, "3 1"),
        ("--gpus all", {}, ""),
        ("--gpus 2", {}, ""),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=2", {}, "2"),
        ("-e CUDA_VISIBLE_DEVICES=2", {"CUDA_VISIBLE_DEVICES": "3"}, "3"),
        ("""--gpus '"device=10,2"'""", {}, "2 10"),
        ("""--gpus '"device=2,3"'""", {"CUDA_VISIBLE_DEVICES": "1"}, "3"),
        ("--gpus device=2 --privileged", {"CUDA_VISIBLE_DEVICES": "0"}, "0"),
        ("--device nvidia.com/gpu=1", {}, "1"),
        ("-e NVIDIA_VISIBLE_DEVICES=1", {}, "1"),
    ],
)
def test_the_gpus_that_the_operator_names_are_known_by_the_hosts_numbers(line, env, gpus):
    assert named_gpus(line and args_of(line), env) == gpus.split()
