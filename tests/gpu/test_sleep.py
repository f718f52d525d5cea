"""Models that take turns on a GPU, under real weights in bfloat16, with graphs. Each test needs the whole card."""

import pytest

from tests.gpu import architectures
from tests.support.gpu import ask_gpu
from tests.support.sleeping import TakingTurns, assert_turns_take_no_boot

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_model_answers_alike_once_its_weights_are_back_from_the_host(engine, tmp_path):
    config = architectures.small_config(engine, tmp_path, limit=None)
    with TakingTurns(tmp_path, config, int(ask_gpu("memory.total")) << 19) as served:
        assert_turns_take_no_boot(served, tolerance=0.25)  # two steps of bfloat16
        assert any("with its weights in the host's memory" in message for message in served.news_of("a"))
