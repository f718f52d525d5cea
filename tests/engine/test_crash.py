"""One crash of a real engine, with all that can outlast it: a standby, the weights, the KV cache and the disk."""

import pytest

from tests.support import disk, standby, streams
from tests.support.serve import prompt_of

pytestmark = pytest.mark.engine
ASKED = [{"prompt": [7, 8], "max_tokens": 200, "temperature": 0, "extra_body": {"ignore_eos": True}}]


def test_a_standby_takes_over_with_the_stream_the_cache_and_the_files_that_it_had_left_alone(tiny_llama, tmp_path):
    config = disk.config(tiny_llama, tmp_path, engine="sglang", standby=True)
    config["prefix_cache"]["keep"] = config["memory"]["keep_weights"] = True
    with disk.ServedWithDisk(tmp_path, config) as served:
        prompt, later = prompt_of(600, "before"), prompt_of(600, "after")
        hit, files = served.ready().ordinary_hit(prompt), served.files()
        expected = streams.undisturbed(served, ASKED)
        standby.await_ready(served)
        assert files and files <= served.files()

        with served.restarted(), streams.reading(served, ASKED) as reads:
            served.kill_rank()
        assert reads == expected and list(standby.phases_s(served)) == ["ending", "adoption"]
        assert served.answer(prompt) == hit and served.loaded_bytes() == 0

        later_hit = served.ordinary_hit(later)
        served.crowd_out()
        assert [served.answer(prompt), served.answer(later)] == [hit, later_hit] and served.loaded_bytes() > 0
