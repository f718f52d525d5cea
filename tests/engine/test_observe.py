"""Observe mode, on one boot: SGLang sizes its own cache, and a floor that cannot be kept makes Tidegate want to act."""

import shutil

import psutil
import pytest

from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of

pytestmark = pytest.mark.engine


@pytest.mark.slow
def test_it_measures_and_records_but_changes_nothing(tiny_llama, tmp_path):
    shutil.copy(IN_ENGINE / "sglang_spy.py", tmp_path)
    config = {
        "model": tiny_llama,
        "device": "cpu",
        "engine_args": ["--max-total-tokens", 12000],
        "env": {"SPY_FOLDER": str(tmp_path)},
        "adapters": [{"file": "sglang_spy.py", "module": "sglang.srt.model_executor.model_runner"}],
        "memory": {"mode": "observe", "floor": psutil.virtual_memory().total, "probe": False},
    }
    with Served(tmp_path, config) as served:

        def recorded():
            return [e["message"] for e in served.json("events")["events"] if e["kind"] == "observe"]

        status = served.ready().json("status")
        assert (status["mode"], status["kv_tokens"]) == ("observe", 12000)
        eventually(lambda: any("holding all prefills" in message for message in recorded()))
        assert recorded()[0].startswith("would refuse to boot")

        (tmp_path / f"chunks-{status['ranks'][0]['pid']}").unlink()
        served.complete(prompt_of(8300, seed=1))
        assert served.chunks(status["ranks"][0]["pid"]) == [2048] * 4 + [108]
        eventually(lambda: served.metric("tidegate_withheld_releases_total")[0] >= 2)
        assert served.metric("tidegate_empty_cache_total") == served.metric("tidegate_prefill_held") == {0: 0}
        assert "observe" in served.cli("set", "chunk_tokens=512").stderr
