"""Resuming and resizing on real vLLM with speculation. The model drafts for itself, so a step gives several tokens."""

import json
import re
import urllib.request

import pytest

from tests.support import nans, streams
from tests.support.models import make_llama
from tests.support.serve import Served, eventually

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def served(sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    config = streams.config("vllm", model := make_llama(sglang_python, folder / "model", "chat"), folder)
    draft = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    config["engine_args"] = [*config["engine_args"].split(), f"--speculative-config={json.dumps(draft)}"]
    with Served(folder, config) as served:
        served.ready().asked = [body for body in streams.requests("vllm", 8) if "logit_bias" not in body]  # it refuses
        served.expected = streams.undisturbed(served, served.asked)
        yield served


def accepted_drafts(served):
    with urllib.request.urlopen(f"http://{served.listen}/metrics", timeout=60) as answer:
        return float(re.search(r"spec_decode_num_accepted_tokens_total{.*} (\S+)", answer.read().decode())[1])


def test_a_stream_of_each_kind_goes_on_from_wherever_it_is_cut(served):
    assert streams.wrongly_resumed(served, served.asked, served.expected) == {}


def test_streams_go_on_with_the_same_text_after_a_rank_is_killed(served):
    """Only the first kinds, since a short stream would end before a tool call has sent much."""
    with streams.reading(served, served.asked[:3]) as reads:
        served.kill_rank()
    assert reads == served.expected[:3] and accepted_drafts(served) > 100
    eventually(lambda: served.json("status")["gateway"]["resumed_requests"] == len(reads))


def test_nan_in_a_step_that_verifies_drafts_is_held_against_its_own_request(served):
    nans.assert_hidden(served, served.asked[:3], [1, 0, 0], temperature=0)  # on a CPU, top_k ends its verifier


def test_the_cache_shrinks_and_grows_under_streams_and_the_drafts_stay_as_good(served):
    sizes, before = served.json("status")["kv_cache"], accepted_drafts(served)
    assert streams.undisturbed(served, served.asked) == served.expected
    undisturbed = accepted_drafts(served) - before
    served.set(f"kv_tokens={sizes['min_tokens']}")
    with streams.reading(served, served.asked[:3]) as reads:
        served.set(f"kv_tokens={sizes['boot_tokens']}")
    assert reads + streams.undisturbed(served, served.asked[3:]) == served.expected
    assert accepted_drafts(served) - before == pytest.approx(2 * undisturbed, rel=0.05)
