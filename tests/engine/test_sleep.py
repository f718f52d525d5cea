"""Models that take turns sleep in between, on each real engine."""

import shutil

import psutil
import pytest

from tests.support import kept
from tests.support.kept import ServedWithKeptCache
from tests.support.serve import IN_ENGINE, eventually
from tests.support.sleeping import PROMPTS, TakingTurns, assert_turns_take_no_boot

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(1200)]
CACHE_SHARE = 0.42  # of the host, so that two do not fit beside their processes


def taking_turns(engine, model, folder, **more):
    config = kept.config(engine, model, folder, standby=True, env={"MOVING_FOLDER": str(folder)}, **more)
    config["memory"]["keep_weights"] = True
    config["adapters"].append({"file": shutil.copy(IN_ENGINE / "moving_weights.py", folder), "module": engine})
    ranks = config.get("parallel", {"tp": 1})["tp"]
    return TakingTurns(folder, config, round(CACHE_SHARE * psutil.virtual_memory().available / ranks))


def test_sglangs_weights_leave_and_come_back_and_damaged_ones_are_loaded_anew(tiny_llama, tmp_path):
    with taking_turns("sglang", tiny_llama, tmp_path) as served:
        expected = assert_turns_take_no_boot(served)
        assert "the weights have moved back" in served.cli("logs", "--model", "a", "-n", 1000).stdout

        psutil.Process(served.pid_of("a")).kill()  # the next generation adopts what the wake has put on the shelf
        eventually(lambda: served.json("status")["restarts"] == 1)
        assert served.answer_of("a")["tokens"] == expected["a"]["tokens"]
        assert not any("loaded anew" in message for message in served.news_of("a"))
        assert served.answer_of("b") == expected["b"]
        served.await_sleep("a")  # now with adopted weights
        generations = served.generations()
        assert served.answer_of("a") == expected["a"] and served.generations() == generations

        (tmp_path / "damage").touch()
        assert served.answer_of("b") == expected["b"]
        assert any("checksum" in message for message in served.news_of("b"))


def test_two_ranks_of_vllm_sleep_with_their_prefixes_on_disk(tiny_llama, tmp_path):
    disk = {"disk": {"path": str(tmp_path / "kv"), "size": "1GiB"}}
    with taking_turns("vllm", tiny_llama, tmp_path, prefix_cache=disk, parallel={"tp": 2}) as served:
        assert_turns_take_no_boot(served)
        assert ServedWithKeptCache.answer(served["b"], PROMPTS["b"]).cached_tokens > 1000  # from the disk
        assert served.cli("stop").returncode == 0 and served.process.wait(60) == 0 and served.processes() == []
