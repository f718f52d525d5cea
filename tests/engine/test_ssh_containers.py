"""From a `docker run` line to SGLang at TP2 in containers, on two emulated hosts with only sshd, Python and Podman."""

import subprocess
from pathlib import Path

import pytest

from tests.support import containers
from tests.support.containers import IMAGE, Podman
from tests.support.models import greedy_by_transformers
from tests.support.namespaces import PLAIN_PATH
from tests.support.serve import prompt_of
from tests.support.ssh_hosts import CABLED, Launched, SshHosts

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(1200)]

RECIPE = rf"""#!/bin/bash
docker run -d --name tiny --network host --ipc=host --ulimit memlock=-1 \
  -v ~/weights:/models/tiny:ro -e NCCL_IB_HCA=mine \
  {IMAGE} \
  python3 -m sglang.launch_server --model-path /models/tiny --served-model-name tiny \
    --tp 2 --context-length 1024 --max-total-tokens 4096 --host 0.0.0.0 --port 8000
"""


def podman(host, runtime, *arguments):
    return subprocess.check_output([*host.enter, runtime.bin / "podman", *arguments], text=True).split()


def test_a_docker_run_line_serves_on_two_hosts_recovers_and_leaves_nothing(tiny_llama, sglang_python, tmp_path):
    prompt = prompt_of(300, seed=4)
    expected = greedy_by_transformers(sglang_python, tiny_llama, prompt, 8)
    (tmp_path / "run.sh").write_text(RECIPE)
    with Podman() as first, Podman() as second:
        shared = [tiny_llama, Path(sglang_python).parents[1], containers.UNPACKED, first.folder, second.folder]
        paths = [f"{runtime.bin}:{PLAIN_PATH}" for runtime in (first, second)]
        with SshHosts(tmp_path / "hosts", shared, ("root", "root"), paths) as hosts:
            pairs = list(zip(hosts.both, (first, second), strict=True))
            for host in hosts.both:
                (host.home / "weights").symlink_to(tiny_llama)
                for module in ("ray", "tidegate"):
                    ask = [*host.enter, "env", "-i", f"PATH={PLAIN_PATH}", "python3", "-c", f"import {module}"]
                    assert b"No module named" in subprocess.run(ask, capture_output=True).stderr

            with Launched(hosts, tmp_path / "run.sh", "tiny") as served:
                assert served.await_output("Look around").greedy(prompt, 8) == expected
                assert [rank["node"] for rank in served.json("status")["ranks"]] == list(CABLED)
                assert served.output.count("NCCL_IB_HCA=mine (yours)") == 2
                (one,), (other,) = (podman(*pair, "ps", "--quiet") for pair in pairs)

                assert "has this config already" in served.cli("apply", tmp_path / "run.sh").stdout
                podman(*pairs[1], "kill", other)
                assert served.greedy(prompt, 8) == expected
                assert served.json("status")["generation"] > 1
                now = [name for pair in pairs for name in podman(*pair, "ps", "--all", "--quiet")]
                assert len(now) == 2 and not {one, other} & set(now)

                assert served.cli("stop").returncode == 0
                assert hosts.leftovers() == [] and served.process.wait(60) == 0
                assert [podman(*pair, "ps", "--all", "--quiet") for pair in pairs] == [[], []]
