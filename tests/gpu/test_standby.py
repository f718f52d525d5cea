"""A full standby in a GPU's own memory, under real weights in bfloat16, with graphs and overlapped steps."""

import time

import pytest

from benchmarks.agents.team import longest_gap_s
from tests.gpu import architectures
from tests.support import standby
from tests.support.crowd import streaming
from tests.support.kept import ServedWithKeptCache
from tests.support.serve import eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_kill_pauses_a_stream_briefly_and_a_prefix_gives_the_logprobs_of_an_ordinary_hit(engine, tmp_path):
    config = architectures.small_config(engine, tmp_path, "8GiB", standby=True)
    with ServedWithKeptCache(tmp_path, config) as served:
        prompts = [prompt_of(1900, seed) for seed in range(3)]
        expected = [served.ready().ordinary_hit(prompt) for prompt in prompts]
        standby.await_ready(served, 150)
        print(served.cli("status").stdout, served.cli("budget").stdout)
        with streaming(served, prompt_of(100, "stream"), 1900) as pieces, served.restarted():
            served.kill_rank()
            time.sleep(0.3)
            count = len(pieces)
            eventually(lambda: len(pieces) > count, 100, every_s=0.05)
        pause_s = longest_gap_s([at for at, _ in pieces])
        print(f"pause {pause_s:.2f} s", standby.phases_s(served), *standby.news(served), sep="\n")

        assert list(standby.phases_s(served)) == ["ending", "adoption"]
        assert served.kept()["adopted_tokens"] >= 3 * expected[0].cached_tokens
        assert [served.answer(prompt) for prompt in prompts] == expected
        assert pause_s < 5
