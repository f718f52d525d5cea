"""A newcomer's path: the installed wheel serves a real chat model from an empty folder."""

import json

import openai
import pytest

from tests.prepare import WHEEL_ENV
from tests.support.models import CHAT_MODEL
from tests.support.serve import Served, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    config = {"model": CHAT_MODEL, "device": "cpu", "memory": {"kv": "2k tokens"}}
    config["engine_args"] = "--tool-call-parser qwen --log-requests --log-requests-level 3"
    config["env"] = {"DSV41_PREFILL_EMPTY_CACHE_TOKENS": 4096, "DSV41_INDEXER_LOGITS_BUDGET_BYTES": 256 << 20}
    with Served(tmp_path_factory.mktemp("empty"), config, command=[WHEEL_ENV / "bin/tidegate"]) as served:
        yield served.ready()


def test_the_openai_client_gets_a_streamed_answer(served):
    client = openai.OpenAI(base_url=f"http://{served.listen}/v1", api_key="unused")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = client.chat.completions.create(
        model=CHAT_MODEL, messages=question, stream=True, temperature=0, max_tokens=16
    )
    pieces = [chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices]
    assert len(pieces) > 3 and "Paris" in "".join(pieces)
    assert f"curl http://{served.listen}/v1/chat/completions" in served.output


def test_json_output_and_a_forced_tool_call_keep_to_their_schema(served):
    client = openai.OpenAI(base_url=f"http://{served.listen}/v1", api_key="unused")
    city = {"city": {"type": "string", "enum": ["Paris", "Rome"]}}
    schema = {"type": "object", "properties": city, "required": ["city"], "additionalProperties": False}

    def answer(**constraint):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        asked = {"model": CHAT_MODEL, "messages": question, "temperature": 0, "max_tokens": 48}
        return client.chat.completions.create(**asked, **constraint).choices[0].message

    text = answer(response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}).content
    tool = {"type": "function", "function": {"name": "visit", "parameters": schema, "strict": True}}
    (call,) = answer(tools=[tool], tool_choice={"type": "function", "function": {"name": "visit"}}).tool_calls
    assert call.function.name == "visit"
    assert {json.loads(arguments)["city"] for arguments in (text, call.function.arguments)} <= {"Paris", "Rome"}


def test_a_report_has_neither_a_prompt_nor_an_answer_that_the_engine_has_logged(served):
    served.complete("The secret capital of Atlantis is")
    assert "Atlantis" in served.cli("logs").stdout
    report = served.cli("report", "-").stdout
    assert "Atlantis" not in report and "Prefill batch, #new-seq: 1" in report
    assert json.loads(report)["budget"]["kv_tokens"] == 2048


def test_a_pinned_kv_size_is_the_one_allocated(served):
    assert served.json("status")["ranks"][0]["kv_tokens"] == 2048


def test_hand_tuning_variables_are_pins_and_status_says_so(served):
    status = served.json("status")
    assert status["pinned"] == ["empty_cache_tokens", "logits_budget_bytes"]
    assert {"empty_cache_tokens": 4096, "logits_budget_bytes": 256 << 20}.items() <= status["ranks"][0]["knobs"].items()
    assert "empty_cache_tokens is pinned by DSV41_PREFILL_EMPTY_CACHE_TOKENS in env" in served.cli("status").stdout


def test_a_request_that_fills_the_advertised_context_is_served_and_a_longer_one_gets_a_400(served):
    assert served.request("/v1/models")["data"][0]["max_model_len"] == 2045  # SGLang needs the rest to admit it
    assert served.complete(prompt_of(2037, seed=1), 8)["usage"]["total_tokens"] == 2045
    assert served.refusal(prompt_of(2046, seed=1))[0] == 400


def test_ray_and_the_engine_listen_on_loopback_only(served):
    listeners = served.listeners()
    assert {"gcs_server", "raylet"} <= {name for name, _ in listeners}
    assert {host for _, host in listeners} == {"127.0.0.1"}


def test_stop_returns_when_no_process_is_left(served):
    """Ends the shared deployment, so it stays last."""
    assert len(served.processes()) > 8
    assert served.cli("stop").stdout == "Stopped smollm2-135m-instruct.\n"
    assert served.processes() == []
    assert served.process.wait(10) == 0
    assert "nothing is left running" in served.cli("events").stdout and "Atlantis" in served.cli("logs").stdout
    assert "Atlantis" not in (report := served.cli("report", "-").stdout) and "Prefill batch" in report
