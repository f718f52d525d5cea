"""A boot that goes wrong ends with its real cause, and leaves nothing behind."""

import json
import os
import shutil
import signal
import textwrap

import pytest

from tests.support.serve import Served, eventually, launchers, prompt_of
from tidegate.workers.runtimes.reaper import is_alive

pytestmark = pytest.mark.engine
MODEL_RUNNER = "sglang.srt.model_executor.model_runner"


@pytest.fixture
def boot(tiny_llama, tmp_path):
    def start(adapter=None, **config):
        if adapter:
            (tmp_path / "patch.py").write_text(textwrap.dedent(adapter))
            config["adapters"] = [{"file": "patch.py", "module": MODEL_RUNNER}]
        return Served(tmp_path, {"model": tiny_llama, "device": "cpu", **config})

    return start


def engine_started(served):
    return eventually(lambda: launchers(served.await_output("starting sglang").processes()))


@pytest.mark.slow
def test_an_adapter_that_raises_on_one_node_is_named_with_its_rank(boot):
    adapter = """
        import os
        def install(module):
            if os.environ.get("BROKEN"):
                raise KeyError("no such kernel")
    """
    with boot(adapter, parallel={"tp": 2, "nodes": 2}, placement=[{}, {"env": {"BROKEN": 1}}]) as served:
        error = served.failure()
    assert error.startswith(
        f"rank 1 on 127.0.0.1: adapter patch.py failed on {MODEL_RUNNER}: KeyError: 'no such kernel' (sglang 1.0.1)"
    )


@pytest.mark.slow
def test_a_changed_hook_target_stops_a_managed_boot_before_the_weights_load(boot):
    adapter = "def install(module): module.ModelRunner.forward = lambda self, batch: None"
    with boot(adapter, memory={"mode": "manage"}) as served:
        error = served.failure()
    assert f"no probe: {MODEL_RUNNER}.ModelRunner.forward has changed" in error
    assert "manage cannot be had on sglang 1.0.1" in error and "loading the weights" not in served.output


@pytest.mark.slow
def test_a_rank_that_dies_while_it_loads_shows_the_engines_error(boot, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "model.safetensors").write_text("a download that broke off")
    with boot(model="./model", memory={"keep_weights": True}) as served:
        error = served.failure()
    assert error.startswith("rank 0 on 127.0.0.1: ") and "header" in error.splitlines()[0]
    assert "launching again" not in served.output


@pytest.mark.slow
def test_a_probe_that_raises_on_one_rank_ends_the_other_in_its_collective(boot):
    adapter = """
        import os
        def install(module):
            forward = module.ModelRunner.forward
            def failing(self, forward_batch, **options):
                if os.environ.get("BROKEN") and len(forward_batch.input_ids) == 512:
                    raise MemoryError("no room for the gather")
                return forward(self, forward_batch, **options)
            module.ModelRunner.forward = failing
    """
    with boot(adapter, parallel={"tp": 2, "nodes": 2}, placement=[{}, {"env": {"BROKEN": 1}}]) as served:
        error = served.failure()
    assert error.startswith(
        "rank 1 on 127.0.0.1: the probe of a chunk of 512 tokens on a prefix of 0 failed: MemoryError: no room"
    )
    assert served.output.count("starting sglang and loading the adapters\n") == 1 and "serving at" not in served.output


@pytest.mark.slow
def test_an_argument_that_the_engine_rejects_shows_its_error(boot):
    with boot(engine_args=["--no-such-flag"]) as served:
        error = served.failure()
    assert error.splitlines()[0].endswith("exited with status 2; last error: unrecognized arguments: --no-such-flag")
    assert len(error.splitlines()) < 6


def test_a_node_that_is_not_in_the_cluster_is_refused(boot):
    with boot(placement=[{"address": "spark-9"}]) as served:
        assert "spark-9 is not in the cluster, whose nodes are 127.0.0.1" in served.failure()


@pytest.mark.slow
def test_restart_aborts_a_boot_and_ctrl_c_during_the_next_leaves_no_process(boot):
    with boot() as served:
        first = engine_started(served)
        assert served.cli("restart", "--no-wait").returncode == 0
        eventually(lambda: served.output.count("starting sglang and loading the adapters\n") == 2)
        assert not any(is_alive(process.pid) for process in first)
        assert served.json("status")["generation"] == 2 and "serving at" not in served.output
        os.killpg(served.process.pid, signal.SIGINT)  # as a terminal does
        assert served.process.wait(60) == 0
        assert served.processes() == []


@pytest.mark.slow
def test_a_killed_serve_takes_its_embedded_ray_and_the_engine_along(boot):
    with boot() as served:
        engine_started(served)
        served.process.kill()
        eventually(lambda: served.processes() == [], timeout_s=30)


@pytest.mark.slow
def test_a_boot_that_runs_out_of_memory_is_tried_again_without_that_step(boot):
    adapter = """
        import torch
        def install(module):
            forward = module.ModelRunner.forward
            def failing(self, forward_batch, **options):
                if len(forward_batch.input_ids) > 512:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return forward(self, forward_batch, **options)
            module.ModelRunner.forward = failing
    """
    with boot(adapter, max_context_tokens=2048, memory={"limit": "3GiB", "floor": "512MiB"}) as served:
        status = served.ready().json("status")
        assert (status["generation"], status["restarts"]) == (2, 0)
        assert "launching again with no probe of a chunk of 1,024 tokens on a prefix of 0" in served.output
        assert served.json("budget")["chunk_tokens"] == 512
        assert served.complete(prompt_of(2000, seed=1))["usage"]["prompt_tokens"] == 2000
    (stored,) = served.folder.glob("state/*/lessons.json")
    (lesson,) = json.loads(stored.read_text())["configs"].values()
    assert lesson["too_large"][0]["rung"]["chunk_tokens"] == 1024


@pytest.mark.slow
def test_weights_of_unknown_size_end_their_rank_at_its_limit_while_they_load(boot):
    adapter = """
        import time
        def install(module):
            def endless(self):
                held = []
                while len(held) < 100:
                    held.append(b"x" * (64 << 20))
                    time.sleep(0.02)
            module.ModelRunner.load_model = endless
    """
    with boot(adapter, memory={"limit": "2GiB", "floor": "512MiB"}) as served:
        error = served.failure()
    assert error.startswith("rank 0 on 127.0.0.1: out of memory while loading the weights: with 2,")
    assert "launching again" not in served.output


@pytest.mark.slow
def test_a_host_that_runs_low_in_a_compiler_ends_the_rank_and_the_next_launch_serves(boot, tmp_path):
    """The host's reading is made up, so that no other test loses its memory."""
    adapter = f"""
        import dataclasses, pathlib, time
        from tidegate.adapters.memory import meter
        def install(module):
            forward, read, mark = module.ModelRunner.forward, meter.host_pool, pathlib.Path("{tmp_path}/compiled")
            def compiling(self, forward_batch, **options):
                if len(forward_batch.input_ids) == 1024 and not mark.exists():
                    mark.touch()
                    meter.host_pool = lambda root: dataclasses.replace(read(root), available_bytes=100 << 20)
                    time.sleep(600)
                return forward(self, forward_batch, **options)
            module.ModelRunner.forward = compiling
    """
    with boot(adapter, max_context_tokens=2048, memory={"kv": "4096 tokens", "floor": "512MiB"}) as served:
        assert served.ready().json("status")["generation"] == 2
    assert "out of memory while compiling, probing or warming up" in served.output
    assert "has 100 MiB available, and memory.floor is 512 MiB" in served.output
