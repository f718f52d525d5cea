"""SGLang's real weight daemon on two workers. It needs a GPU to share memory, so files stand in for that."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

from tests.support.models import greedy_by_transformers
from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(1200)]
PATCHED = ("weight_cache.daemon", "weight_cache.transport", "weight_cache.config", "model_loader.loader")
PROMPT = prompt_of(200, "kept")


def config(model, **more):
    memory = {"floor": "1GiB", "kv": "4096 tokens", "probe": False, "keep_weights": True}
    return {"model": str(model), "device": "cpu", "max_context_tokens": 1024, "memory": memory, **more}


def weight_events(served):
    return [event["message"] for event in served.json("events")["events"] if event["kind"] == "weights"]


def test_the_weights_load_once_for_a_crash_and_a_restart_and_anew_if_they_must(sglang_python, tiny_llama, tmp_path):
    model = Path(shutil.copytree(tiny_llama, tmp_path / "model"))
    expected = greedy_by_transformers(sglang_python, model, PROMPT, 8)
    adapters = [
        {"file": str(IN_ENGINE / "weight_daemon_on_cpu.py"), "module": f"sglang.srt.{module}"} for module in PATCHED
    ]
    emulated = {"adapters": adapters, "engine_args": "--weight-cache-transport torch_ipc"}
    emulated |= {"parallel": {"tp": 2, "nodes": 2}, "placement": [{"address": "127.0.0.1"}] * 2, "standby": True}

    def loaders():
        assert served.greedy(PROMPT, 8) == expected
        return list(map(int, (tmp_path / "loads").read_text().split()))

    with Served(tmp_path, config(model, env={"FAULT_FOLDER": str(tmp_path)}, **emulated)) as served:
        ranks = [rank["pid"] for rank in served.ready().json("status")["ranks"]]
        daemons = loaders()
        assert len(daemons) == 2 and not set(daemons) & set(ranks)

        eventually(lambda: (served.json("status")["standby"] or {}).get("ready"), 300, every_s=1)
        psutil.Process(ranks[1]).kill()
        eventually(lambda: served.json("status")["generation"] == 2)
        assert loaders() == daemons and weight_events(served)[-1] == "the weight daemon still has the weights"
        assert "the standby takes over" in served.output

        psutil.Process(served.json("status")["controller_pid"]).kill()
        eventually(lambda: "took over generation 2" in served.output)
        eventually(lambda: '"state": "ready"' in served.cli("status", "--json").stdout)
        assert served.cli("restart").returncode == 0 and loaders() == daemons

        os.utime(model / "model.safetensors")
        assert served.cli("restart").returncode == 0
        daemons = loaders()
        assert weight_events(served)[-1].endswith(f"a file of {model} has changed")
        assert len(daemons) == 4 and not any(map(psutil.pid_exists, daemons[:2]))

        psutil.Process(daemons[-1]).kill()  # with this transport, its rank follows
        eventually(lambda: served.json("status")["generation"] == 5)
        assert len(loaders()) == 6 and "loads the weights" in weight_events(served)[-1]

        assert served.cli("stop").returncode == 0 and served.process.wait(60) == 0
        assert served.processes() == []


def test_a_daemon_that_refuses_is_done_without_and_its_reason_is_told(tiny_llama, tmp_path):
    with Served(tmp_path, config(tiny_llama)) as served:
        assert len(served.ready().greedy(PROMPT, 8)) == 8
        assert (
            "a restart will load the weights again" in weight_events(served)[-1]
            and "IPC-capable" in weight_events(served)[-1]
        )
        assert served.json("status")["restarts"] == 0
        assert not any("weight_daemon" in " ".join(process.cmdline()) for process in served.processes())
