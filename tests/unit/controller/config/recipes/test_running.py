"""The parts of `import --running` that need no container. The answer of Docker's daemon is written out here."""

import subprocess
import sys

import pytest

from tidegate.controller.config.recipes.running.containers import RunningContainer
from tidegate.controller.config.recipes.running.environment import with_references
from tidegate.controller.config.recipes.running.reading import import_running
from tidegate.controller.config.recipes.text import shown
from tidegate.controller.errors import Refusal


def test_dockers_description_of_a_container_gives_the_options_that_start_it_again():
    inspected = {
        "Config": {"User": "1000"},
        "Mounts": [
            {"Type": "bind", "Source": "/srv/m", "Destination": "/m", "RW": False},
            {"Type": "volume", "Name": "hub", "Source": "/var/lib/docker/hub", "Destination": "/hub", "RW": True},
        ],
        "HostConfig": {
            "NetworkMode": "bridge",
            "CapAdd": ["IPC_LOCK"],
            "Memory": 1 << 30,
            "Ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}],
            "Devices": [{"PathOnHost": "/dev/infiniband", "PathInContainer": "/dev/infiniband"}],
            "DeviceRequests": [{"Count": 0, "DeviceIDs": ["2", "3"]}],
        },
        "NetworkSettings": {"Ports": {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "81"}], "22/tcp": None}},
    }
    assert list(RunningContainer("docker", inspected).options()) == [
        ("-v", "/srv/m:/m:ro"),
        ("-v", "hub:/hub"),
        ("--cap-add", "IPC_LOCK"),
        ("--memory", "1073741824"),
        ("--ulimit", "memlock=-1:-1"),
        ("--user", "1000"),
        ("--device", "/dev/infiniband:/dev/infiniband"),
        ("--gpus", '"device=2,3"'),
        ("--network", "bridge"),
        ("-p", "127.0.0.1:81:8000/tcp"),
    ]


def test_an_engine_that_has_only_a_title_left_is_refused_for_that(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # so that no runtime of this machine is asked
    command = ["VLLM::APIServer", "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, executable=sys.executable, **pipes) as engine:
        engine.stdout.readline()
        with pytest.raises(Refusal, match=f"process {engine.pid}: it has replaced its command line with a title"):
            import_running(str(engine.pid), {})


def test_a_secret_inside_a_longer_value_is_not_printed():
    env, words = with_references(
        {"OTEL_HEADERS": "Authorization=Bearer open-sesame"}, ["--kv-transfer-config", '{"password": "open-barley"}']
    )
    assert shown(" ".join([*env.values(), *words])) == "$OTEL_HEADERS --kv-transfer-config $KV_TRANSFER_CONFIG"
