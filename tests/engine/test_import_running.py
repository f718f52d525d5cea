"""`tidegate import` against real Podman containers, and what its config then serves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.containers import Podman
from tests.support.serve import BOOT_TIMEOUT_S, Endpoint, Served, eventually, prompt_of, require_isolation, run_tidegate
from tidegate.adapters.sglang import without_kernels
from tidegate.workers.node import network

pytestmark = pytest.mark.engine

SECRET = "only-the-engine-has-this"
CPU_FLAGS = "--device cpu --dtype float32 --attention-backend torch_native --disable-overlap-schedule --sleep-on-idle"
# It stands in for vLLM where no boot is needed: it has the launcher's name, and a child with the same command line.
IDLE_LAUNCHER = b"#!/usr/bin/env python3\nimport os, time\nos.fork()\nopen('/tmp/up', 'w')\ntime.sleep(600)\n"


@pytest.fixture(scope="module")
def podman():
    with Podman() as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def on_path(podman, monkeypatch):
    monkeypatch.setenv("PATH", podman.path)
    yield
    podman("rm", "--all", "--force", "--time=0")


def imported(*arguments):
    done = run_tidegate("import", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    assert SECRET not in done.stdout
    printed = json.loads(done.stdout)
    return printed["config"], "\n".join(printed["notes"])


def hook_for_the_cpu():
    """Return the files with which an image's SGLang runs without its CUDA kernels, as the official wheel cannot."""
    adapters = Path(without_kernels.__file__).parents[1]
    files = {
        f"/opt/hook/tidegate/adapters/{path.relative_to(adapters)}": path.read_bytes()
        for path in adapters.rglob("*.py")
    }
    hook = b"from tidegate.adapters.sglang import without_kernels\nwithout_kernels.install()\n"
    return files | {"/opt/hook/sitecustomize.py": hook}


def has_started(podman, container):
    return "up" in podman("exec", container, "ls", "/tmp").split()


def test_the_launch_that_a_script_in_an_image_has_made_is_read_from_its_process(podman, tmp_path):
    script = (
        b'#!/bin/bash\nexport NCCL_DEBUG=WARN\necho 1 > /opt/patched.py\ncd /opt\n/opt/vllm serve "$MODEL" -tp 2 "$@"'
    )
    files = {"/opt/start.sh": script, "/opt/vllm": IDLE_LAUNCHER}
    image = podman.make_image("localhost/chat:1", files, {"OF_THE_IMAGE": "1"})
    options = ["-d", "--network=host", "--entrypoint=/opt/start.sh", "-v", f"{tmp_path}:/w:ro", "-e", "MODEL=/w"]
    podman("run", "--name=chat", *options, "-e", f"HF_TOKEN={SECRET}-2", image, "--api-key", SECRET, "--x", "${a} b")
    podman("run", "--name=other", *options, image, "--port", "81")
    eventually(lambda: has_started(podman, "chat") and has_started(podman, "other"))

    config, notes = imported("--running", "chat")
    assert (config["engine"], config["model"], config["parallel"]) == ("vllm", "/w", {"tp": 2})
    assert config["engine_args"] == ["--api-key", "${API_KEY}", "--x", "$${a} b"]
    assert config["env"] == {"HF_TOKEN": "${HF_TOKEN}", "MODEL": "/w", "NCCL_DEBUG": "WARN"}
    assert config["container"]["image"] == image and f"{tmp_path}:/w:ro" in config["container"]["args"]
    assert config["container"]["args"][-2:] == ["-w", "/opt"]
    first_note, second_note, *_ = notes.splitlines()
    assert "differ from its image" in first_note and first_note.endswith(": /opt/patched.py")
    assert "export" in second_note and "HF_TOKEN, API_KEY" in second_note

    script_process = psutil.Process(int(podman("inspect", "--format={{.State.Pid}}", "chat")))
    for process in (script_process, *script_process.children(recursive=True)):
        assert imported("--running", process.pid)[0] == config
    choices = run_tidegate("import", "--running")
    assert choices.returncode == 2 and SECRET not in choices.stderr
    assert [choices.stderr.count(f"vllm /w, in container {name}\n") for name in ("chat", "other")] == [1, 1]


def test_a_plain_process_is_read_without_what_any_login_has(tmp_path):
    (launcher := tmp_path / "vllm").write_text("import sys; print(flush=True); sys.stdin.read()")
    env = {**os.environ, "SSH_TTY": "/dev/pts/9", "MY_SWITCH": "1", "VLLM_API_KEY": "1234"}
    command = [sys.executable, launcher, "serve", "./m", "--port=81"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        config, _ = imported("--running", engine.pid)
    assert (config["model"], config["python"], config["listen"]) == (f"{tmp_path}/m", sys.executable, "0.0.0.0:81")
    assert (config["env"]["MY_SWITCH"], config["env"]["VLLM_API_KEY"]) == ("1", "${VLLM_API_KEY}")
    assert not {"SSH_TTY", "HOME", "PATH"} & config["env"].keys() and "container" not in config
    assert "neither a process nor a container" in run_tidegate("import", "--running", "absent").stderr


@pytest.mark.slow
@pytest.mark.timeout(1200)  # two boots
def test_the_config_of_a_running_sglang_serves_the_same(podman, tiny_llama, tmp_path):
    require_isolation()
    stock, prompt = Endpoint(), prompt_of(60, 1)
    stock.listen, stock.model = f"127.0.0.1:{(port := network.free_port())}", "chat"
    script = f"""#!/bin/bash
        exec 2>&1
        export SGLANG_USE_CPU_ENGINE=1 OMP_NUM_THREADS=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
        python3 -m sglang.launch_server --model-path "$MODEL" --served-model-name chat --port {port} {CPU_FLAGS} \\
          --context-length 512 --max-total-tokens 4096 --max-running-requests 4 --grammar-backend none"""
    files = {"/opt/start.sh": script.encode(), **hook_for_the_cpu()}
    image = podman.make_image("localhost/stock:1", files, {"PYTHONPATH": "/opt/hook"})
    options = ["--network=host", "--entrypoint=/opt/start.sh", "-v", f"{tiny_llama}:/w:ro", "-e", "MODEL=/w"]
    podman("run", "-d", "--name=stock", *options, "-e", "HF_HUB_OFFLINE=1", image)

    def is_serving():
        assert podman("ps", "--quiet"), podman("logs", "stock")
        return network.answers(f"http://{stock.listen}/health", 10)

    eventually(is_serving, BOOT_TIMEOUT_S, 2)
    expected, models = stock.greedy(prompt, 8), stock.request("/v1/models")["data"]
    config, notes = imported("--running", "stock")
    podman("rm", "--force", "--time=0", "stock")

    with Served(tmp_path, config | {"memory": config["memory"] | {"probe": False}}) as served:
        served.ready()
        assert stock.greedy(prompt, 8) == expected
        (model,) = stock.request("/v1/models")["data"]
        assert [(model["id"], model["max_model_len"])] == [(entry["id"], entry["max_model_len"]) for entry in models]
    assert "differ from its image" not in notes


@pytest.mark.slow
@pytest.mark.timeout(1200)  # two boots
def test_a_recipe_serves_with_its_mod_applied_also_after_a_restart(podman, tiny_llama, tmp_path):
    (mod := tmp_path / "mods/template").mkdir(parents=True)
    (mod / "five.jinja").write_text("w11 w12 w13 w14 {{ messages[0]['content'] }}")
    (mod / "run.sh").write_text('cp five.jinja "$WORKSPACE_DIR/"')
    (recipe := tmp_path / "recipe.yaml").write_text(f"""
recipe_version: "2"
model: {Path(tiny_llama)}
runtime: sglang
container: {podman.make_image("localhost/modded:1")}
mods: [mods/template]
defaults: {{port: {network.free_port()}}}
command: sglang serve --model-path {{model}} --port {{port}} --max-total-tokens 4096 --chat-template five.jinja
""")
    config, _ = imported(recipe)

    def prompt_tokens():
        chat = {"model": served.model, "messages": [{"role": "user", "content": "w15"}], "max_tokens": 1}
        return served.request("/v1/chat/completions", chat)["usage"]["prompt_tokens"]

    with Served(tmp_path, config | {"memory": config["memory"] | {"probe": False}}) as served:
        served.ready()
        first_containers = podman.containers()
        assert prompt_tokens() == 5
        assert served.cli("restart").returncode == 0
        eventually(
            lambda: (status := served.json("status"))["generation"] == 2 and "ready" in status["state"].lower(),
            BOOT_TIMEOUT_S,
            2,
        )
        assert prompt_tokens() == 5 and podman.containers() != first_containers
