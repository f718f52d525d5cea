"""SGLang's request parameters and routes, one request for each, for a chat model on a CPU."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
_TOOL = {"name": "note", "parameters": _SCHEMA}
_TAG = {
    "type": "structural_tag",
    "structures": [{"begin": "<a>", "schema": _SCHEMA, "end": "</a>"}],
    "triggers": ["<a"],
}
_MESSAGES = [{"role": "user", "content": "the tide"}]


def _each(**values):
    return [{name: value} for name, value in values.items()]


_SAMPLING = [
    *_each(temperature=0, top_p=0.5, top_k=5, min_p=0.1, n=2, stop=["a"], stop_token_ids=[5], stop_regex="a+b"),
    *_each(frequency_penalty=1, presence_penalty=1, repetition_penalty=1.2, logit_bias={"5": 3}, regex="[ab]+"),
    *_each(ebnf='root ::= "a" | "b"', no_stop_trim=True, ignore_eos=True, skip_special_tokens=False),
    *_each(custom_params={"a": 1}),
    {"top_k": 5, "top_p": 0.5, "min_p": 0.1},
]
_REQUEST = _each(stream=True, extra_key="a", cache_salt="a", priority=1, session_id="a")
_OPENAI = [
    *_SAMPLING,
    *_REQUEST,
    *_each(seed=7, user="a", min_tokens=2, return_token_ids=True, return_cached_tokens_details=True),
    *_each(return_spec_tokens_details=True),
    *({"seed": 7} | more for more in _each(top_p=0.5, top_k=5, min_p=0.1, n=2, temperature=0)),
    {"seed": -1},
    {"seed": 2**63 - 1},
    {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
    {"response_format": _TAG},
]
# These need a flag or another kind of model, so the engine may turn them down.
_OPTIONAL = [
    *_each(return_hidden_states=True, return_routed_experts=True, lora_path="a", custom_logit_processor="a"),
    *_each(watermark={"enabled": True}, session_params={"id": "none"}),
]
_COMPLETION = [
    *_each(best_of=1, echo=True, logprobs=2, suffix="a", json_schema=json.dumps(_SCHEMA), max_tokens=1),
    {"echo": True, "logprobs": 2},
    {"prompt": ["a", "b"]},
    {"prompt": [5, 6]},
]
_CHAT = [
    *_each(logprobs=True, max_completion_tokens=2, reasoning_effort="low", separate_reasoning=False, input_ids=[5, 6]),
    *_each(stream_reasoning=False, chat_template_kwargs={"a": 1}, return_prompt_token_ids=True, return_meta_info=True),
    {"logprobs": True, "top_logprobs": 2},
    {"messages": [*_MESSAGES, {"role": "assistant", "content": "a"}], "continue_final_message": True},
    *(
        {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": choice, "parallel_tool_calls": False}
        for choice in ("auto", "none", "required", {"type": "function", "function": {"name": "note"}})
    ),
]
_RESPONSE = [
    *_REQUEST,
    *_each(instructions="a", metadata={"a": "b"}, store=False, top_p=0.5, top_k=5, min_p=0.1, truncation="auto"),
    *_each(reasoning={"effort": "low"}, stop="a", repetition_penalty=1.2, input=_MESSAGES),
    {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
    {"text": {"format": {"type": "json_schema", "name": "a", "schema": _SCHEMA}}},
    {"tools": [{"type": "function", **_TOOL}]},
]
_MESSAGE = [
    *_each(stream=True, system="a", stop_sequences=["a"], top_k=5, top_p=0.5),
    {"tools": [{"name": "note", "input_schema": _SCHEMA}]},
]
_NATIVE_SAMPLING = [
    *_SAMPLING,
    *_each(sampling_seed=7, min_new_tokens=2, max_new_tokens=0, stream_interval=2, json_schema=json.dumps(_SCHEMA)),
    *_each(structural_tag=json.dumps(_TAG), spaces_between_special_tokens=False),
]
_SCORES = _each(logprob_start_len=0, top_logprobs_num=2, token_ids_logprob=[5, 6], return_text_in_logprobs=True)
_NATIVE = [
    *_REQUEST,
    *_each(text=["a", "b"], return_prompt_token_ids=True, log_metrics=False, no_logs=True, return_bytes=True),
    {"text": None, "input_ids": [5, 6]},
    *({"return_logprob": True} | more for more in _SCORES),
    *({"sampling_params": {"max_new_tokens": 3} | more} for more in _NATIVE_SAMPLING),
]
_OPTIONAL_NATIVE = [
    *_OPTIONAL,
    *_each(return_entropy=True, return_sampling_mask=True, return_indexer_topk=True, max_thinking_tokens=1),
    {"return_sampling_mask": True, "sampling_params": {"max_new_tokens": 3, "top_k": 5}},
    {"return_logprob": True, "top_logprobs_num": 2, "return_flat_raw_output_top_logprobs": True},
    {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0, "return_flat_raw_top_logprobs": True},
    {"sampling_params": {"max_new_tokens": 3, "beam_width": 2}},
    {"text": None, "input_embeds": [[0.0, 1.0]]},
]
_READ = """
    /health /health_generate /ready /ping /model_info /server_info /get_model_info /get_server_info /v1/models /v1/loads
    /api/tags /openapi.json /freeze_gc
"""


def requests(model):
    """Yields the route, the body, and whether the engine may turn it down with a 4xx."""
    completion = {"model": model, "prompt": "the tide", "max_tokens": 3}
    chat = {"model": model, "messages": _MESSAGES, "max_tokens": 3}
    native = {"text": "the tide", "sampling_params": {"max_new_tokens": 3}}
    ollama = {"model": model, "stream": False, "options": {"num_predict": 3}}
    question = {"id": "a", "type": "yes_no", "question": "Is it?"}
    variants = [
        ("/v1/completions", completion, [*_OPENAI, *_COMPLETION], _OPTIONAL),
        ("/v1/chat/completions", chat, [*_OPENAI, *_CHAT], _OPTIONAL),
        ("/v1/responses", {"model": model, "input": "the tide", "max_output_tokens": 16}, _RESPONSE, []),
        ("/v1/messages", chat, _MESSAGE, []),
        ("/generate", native, _NATIVE, _OPTIONAL_NATIVE),
    ]
    for route, body, served, optional in variants:
        yield from ((route, body | more, False) for more in [{}, *served])
        yield from ((route, body | more, True) for more in optional)
    yield from ((route, None, False) for route in _READ.split())
    served_routes = {
        "/v1/messages/count_tokens": chat,
        "/invocations": chat,
        "/tokenize": completion,
        "/detokenize": {"model": model, "tokens": [5, 6]},
        "/v1/score": {"model": model, "query": "a", "items": ["b", "c"], "label_token_ids": [5, 6]},
        "/api/chat": ollama | {"messages": _MESSAGES},
        "/api/generate": ollama | {"prompt": "the tide"},
        "/api/show": {"model": model},
        "/vertex_generate": {"instances": [{"text": "a"}], "parameters": {"sampling_params": {"max_new_tokens": 3}}},
        "/parse_function_call": {"text": "a", "tool_call_parser": "qwen", "tools": []},
        "/separate_reasoning": {"text": "a", "reasoning_parser": "qwen3"},
        "/open_session": {"capacity_of_str_len": 100},
        "/close_session": {"session_id": "none"},
        "/abort_request": {"rid": "none"},
    }
    yield from ((route, body, False) for route, body in served_routes.items())
    optional_routes = {
        "/v1/embeddings": {"model": model, "input": "a"},
        "/v1/classify": {"model": model, "input": "a"},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
        "/v1/decisions": {"model": model, "input": "a", "questions": [question]},
        "/encode": {"text": "a"},
        "/classify": {"text": "a"},
        "/v1/responses/resp_none": None,
        "/flush_cache": None,  # it is turned down while requests run
    }
    yield from ((route, body, True) for route, body in optional_routes.items())


def ask(address, route, body=None, key=None, method=None):
    """Returns the status and the text of the answer."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://{address}{route}", data, headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=400) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def failures(served):
    """Returns each request that was not served as it should be, with its answer."""

    def failure(case):
        route, body, is_optional = case
        status, text = ask(served.listen, route, body)
        is_served = status == 200 and 'data: {"error"' not in text
        return None if is_served or (is_optional and 400 <= status < 500) else (route, body, status, text[:300])

    with ThreadPoolExecutor(4) as pool:
        return list(filter(None, pool.map(failure, requests(served.model))))
