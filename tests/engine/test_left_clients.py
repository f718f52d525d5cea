"""Each real engine misses that clients have left. Its steps are slowed, so that no request ends by itself."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults, leaving, streams
from tests.support.serve import BOOT_TIMEOUT_S, Served, eventually

pytestmark = [pytest.mark.engine, pytest.mark.slow]
STEP_S = 0.03
STALL_S = 12


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def served(request, chat_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    config = streams.config(request.param, chat_llama, folder, stall_timeout_s=STALL_S, env=env)
    if request.param == "sglang":
        config["engine_args"] += " --enable-response-store"
    with Served(folder, leaving.with_faults(config, folder)) as served:
        served.ready().engine = request.param
        with faults.injected(served, slow=STEP_S):
            yield served


def await_decoding(served, count, timeout_s=15):
    eventually(lambda: served.json("status")["activity"]["decoding_requests"] == count, timeout_s)


def test_an_engine_that_notices_needs_no_help(served):
    with leaving.asking(served.listen, served.model, leaving.LONG | {"stream": True}):
        await_decoding(served, 1)
    await_decoding(served, 0)
    assert leaving.logged_aborts(served) == 0
    assert "abort" in served.json("status")["ranks"][0]["adapters"]


@pytest.mark.parametrize("fault", [{"deaf": ""}, {"stubborn": 3}], ids=["a missed disconnect", "a lost abort"])
@pytest.mark.parametrize("has_gateway", [True, False], ids=["through the gateway", "direct"])
def test_the_requests_of_left_clients_are_aborted_and_no_other(served, fault, has_gateway):
    address = served.listen if has_gateway else streams.engine_address(served)
    before = leaving.logged_aborts(served)
    with leaving.asking(address, served.model, leaving.LONG | {"stream": True}), faults.injected(served, **fault):
        with (
            leaving.asking(address, served.model, leaving.LONG),
            leaving.asking(address, served.model, leaving.LONG | {"stream": True}),
            leaving.asking(address, served.model, leaving.LONG | {"stream": True, "n": 2}),
        ):
            await_decoding(served, 5)
        await_decoding(served, 1)
    await_decoding(served, 0)
    assert leaving.logged_aborts(served) > before
    assert served.json("status")["generation"] == 1


def test_a_background_response_is_finished_though_its_client_has_left(served):
    """Only vLLM goes on with one that streams."""
    body = {"input": "tide", "background": True, "max_output_tokens": 200, "logit_bias": {"40": 100}}
    body |= {"stream": served.engine == "vllm", "request_id": "resp_left", "temperature": 0}
    before = leaving.logged_aborts(served)
    with leaving.asking(served.listen, served.model, body, "/v1/responses") as connection:
        with connection.getresponse() as response:
            assert response.status == 200
        await_decoding(served, 1)
    await_decoding(served, 0, timeout_s=60)
    assert served.request("/v1/responses/resp_left")["usage"]["output_tokens"] == 200
    assert leaving.logged_aborts(served) == before


def test_an_engine_that_ignores_aborts_has_stalled_and_a_resumed_stream_is_watched_too(served):
    asked = {"prompt": [9], "max_tokens": 800, "temperature": 0, "extra_body": {"ignore_eos": True}}
    long_stream = leaving.LONG | {"stream": True}
    with ThreadPoolExecutor() as pool, leaving.asking(served.listen, served.model, long_stream):
        staying = pool.submit(streams.undisturbed, served, [asked])
        with faults.injected(served, stubborn="inf"):
            with leaving.asking(served.listen, served.model, long_stream):
                await_decoding(served, 3)
            (failure,) = eventually(lambda: served.json("status")["failures"], 3 * STALL_S)
        assert failure["cause"] == "stalled" and "whose client has left" in json.dumps(failure)
        assert staying.result(BOOT_TIMEOUT_S)[0].usage == (1, 800)
        assert served.json("status")["gateway"]["resumed_requests"] == 2
        await_decoding(served, 1)
        (served.folder / "deaf").touch()
    await_decoding(served, 0)
    assert served.json("status")["generation"] == 2
