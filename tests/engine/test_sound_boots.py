"""The canary on real weights in bfloat16, over many boots."""

import pytest

from tests.support.models import CHAT_MODEL
from tests.support.serve import Served

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(1800)]
BOOTS = 20


def test_no_sound_boot_fails_its_canary(tmp_path):
    config = {
        "model": CHAT_MODEL,
        "device": "cpu",
        "engine_args": "--dtype bfloat16",
        "max_context_tokens": 512,
        "prefill": {"max_chunk_tokens": 64},
        "memory": {"kv": "2048 tokens", "probe": False},
    }
    with Served(tmp_path, config) as served:
        for _ in range(BOOTS - 1):
            assert served.ready().cli("restart").returncode == 0
        status = served.json("status")
        assert (status["generation"], status["failures"]) == (BOOTS, [])
        assert served.output.count("of the reference, where") == BOOTS - 2
