"""A worker's weight daemon in a real Podman container, with a few lines of Python in place of SGLang."""

import dataclasses

import psutil
import pytest

from tests.support.containers import Podman
from tests.support.samples import launch_spec
from tests.support.serve import eventually
from tidegate.workers.agent.worker import Worker
from tidegate.workers.spec import ContainerSpec

pytestmark = pytest.mark.engine  # Podman comes with `make test-setup`

READY = "pathlib.Path(os.environ['SGLANG_WEIGHT_CACHE_READY_TEMPLATE'].format(device_uuid='gpu'))"
DAEMON = f"""
import os, pathlib, secrets, time
class WeightCacheDaemon:
    def load(self): ...
def launch_weight_cache_daemons(words, rendezvous, timeout):
    print(*words, flush=True)
    {READY}.write_text(secrets.token_hex())
    time.sleep(600)
"""
LAUNCHER = f"""
import os, pathlib, sys, time
while not {READY}.exists() or not {READY}.read_text():
    time.sleep(0.05)
print(sys.argv[-1], {READY}.read_text(), flush=True)
time.sleep(600)
"""
BUILD = {
    "__init__.py": "",
    "launch_server.py": LAUNCHER,
    "srt/server_args.py": "prepare_server_args = list",
    "srt/weight_cache/daemon.py": DAEMON,
    "srt/weight_cache/vmm_driver.py": "",
}


@pytest.fixture
def podman(monkeypatch, tmp_path):
    with Podman() as runtime:
        for name, value in {
            "PATH": runtime.path,
            "XDG_CACHE_HOME": tmp_path / "cache",
            "HF_HOME": tmp_path / "hf",
        }.items():
            monkeypatch.setenv(name, str(value))
        yield runtime


def test_it_outlasts_the_engines_container_and_ends_with_the_worker(podman, tmp_path):
    files = {f"/fork/sglang/{name}": text.encode() for name, text in BUILD.items()}
    files |= {"/baked/config.json": b"{}", "/baked/model.safetensors": b"weights"}
    image = podman.make_image("localhost/keeps:1", files, {"PYTHONPATH": "/fork"})
    (mod := tmp_path / "mod.py").write_text("SCALE = 1")
    container = ContainerSpec(image, None, ("-v", f"{mod}:/mod.py"), ("cp /mod.py /fork/sglang/mod.py",))
    places = {"container": container, "log_path": str(tmp_path / "log"), "folder": str(tmp_path), "model": "/baked"}
    places |= {"python": "/usr/bin/python3"}
    first = launch_spec(**places, daemon_ports=(1, 2), reloads=True, engine_args=("--hf-token", "sk-not-for-logs"))
    worker = Worker()
    first = worker.inspect(first).fill_in(first)

    def weights_of(spec):
        worker.start(spec)
        eventually(lambda: worker.observe(spec.generation).daemon.ready)
        (line,) = eventually(lambda: worker.logs(1))
        assert line.startswith("--weight-cache-mode=client ") and len(podman.containers()) == 2
        assert worker.end_engine() and len(podman.containers()) == 1
        return line

    try:
        loaded = weights_of(first)
        facts = [
            worker.inspect(dataclasses.replace(first, **changes))
            for changes in ({"generation": 2}, {"env": {"A": "b"}})
        ]
        assert [(node.has_weight_daemon, node.has_weights) for node in facts] == [(True, True), (True, False)]
        assert weights_of(dataclasses.replace(first, generation=2, reloads=False)) == loaded
        assert weights_of(dataclasses.replace(first, generation=3)) != loaded
        assert not any("sk-not-for-logs" in str(process.info) for process in psutil.process_iter(["cmdline"]))
        mod.write_text("SCALE = 2")
        assert worker.inspect(first).reason_to_reload == "the engine's build has changed"
        mod.write_text("SCALE = 1")
        podman.make_image(image, files | {"/unrelated": b""}, {"PYTHONPATH": "/fork"})
        assert worker.inspect(first).reason_to_reload == "the image has changed"
    finally:
        worker.close()
    log = (tmp_path / "weights-0.log").read_text()
    assert podman.containers() == [] and "--weight-cache-transport=vmm_fd" in log and "--hf-token [secret]" in log
