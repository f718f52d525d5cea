"""Cuts streams of every route, resumes them on a real engine, and compares each field of each event."""

import json
import math
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tests.support.streams import EMOJI, END_OF_THINKING, NO_THINKING, SCHEMA, TOOLS, engine_address
from tidegate.adapters.protocol import notes
from tidegate.workers.gateway.stream import Stream

ATTEMPTS = 6
_CLOCKS = re.compile(r"completed_at|.*_(ts|time|latency|throughput)")
_IDS = ("id", "item_id", "call_id", "response_id", "signature")  # the engines draw these at random
_TEXT = "the tide comes in and the tide goes out " * 12  # long enough for a hit in the prefix cache
_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def completions(prompt=_TEXT):
    """These need no chat template."""
    body = {"prompt": prompt, "max_tokens": 12, **_USAGE}
    return {
        "logprobs": ("/v1/completions", body | {"logprobs": 2, "return_token_ids": True}),
        "echo": ("/v1/completions", body | {"echo": True, "frequency_penalty": 1.0, "min_tokens": 8}),
    }


def of_every_route(engine):
    messages = [{"role": "user", "content": _TEXT}]
    chat = {"messages": messages, "max_tokens": 12, **_USAGE}
    scored = {"logprobs": True, "top_logprobs": 2}
    emoji = {"regex": EMOJI} if engine == "sglang" else {"structured_outputs": {"regex": EMOJI}}
    call = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 40, **NO_THINKING}
    response = {"input": _TEXT, "max_output_tokens": 12}
    response_scores = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response_tool = {"type": "function", "name": "note", "strict": True, "parameters": SCHEMA}
    requests = completions() | {
        "split characters": ("/v1/completions", {"prompt": "</think>", "max_tokens": 14, "logprobs": 1, **emoji}),
        "chat": ("/v1/chat/completions", chat | scored | NO_THINKING),
        "reasoning": ("/v1/chat/completions", chat | scored | {"logit_bias": {str(END_OF_THINKING): 5}}),
        "tool": ("/v1/chat/completions", chat | scored | call),
        "messages": ("/v1/messages", {"messages": messages, "max_tokens": 12}),
        "responses": ("/v1/responses", response),
        "tool in responses": ("/v1/responses", response | NO_THINKING | {"tools": [response_tool]}),
    }
    if engine == "sglang":
        scores = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}
        sampling = {"max_new_tokens": 12, "temperature": 0}
        requests["generate"] = ("/generate", {"text": _TEXT, "sampling_params": sampling, **scores})
        requests["seeded"] = ("/v1/chat/completions", chat | {"temperature": 1, "seed": 7, "top_k": 50})
    else:
        requests["token ids"] = ("/v1/chat/completions", chat | {"return_token_ids": True})
        requests["scored responses"] = ("/v1/responses", response | response_scores | NO_THINKING)
    return requests


class EnginePort:
    """Asks a deployment's engine as its gateway does."""

    def __init__(self, served, key="none"):
        self._address, self._model, self._key = engine_address(served), served.model, key

    def wire(self, route, body, journal=b""):
        """Returns the notes and the events of one generation."""
        body = json.dumps({"model": self._model, "stream": True, "temperature": 0, **body}).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        request = urllib.request.Request(
            f"http://{self._address}{route}", journal + body, headers | {notes.HEADER: len(journal)}
        )
        with urllib.request.urlopen(request, timeout=400) as answer:
            return re.findall(rb"(?s).*?\n\n", answer.read())

    def differences(self, route, body, share):
        """Cuts the stream after that share of its events, and says where the client would read something else."""
        for _ in range(ATTEMPTS):
            wire = self.wire(route, body)
            ends = [at + 1 for at, event in enumerate(wire) if b"data: {" in event]
            whole, cut = Stream(), Stream()
            expected = _events(whole.feed(b"".join(wire)) + whole.finish())
            received = cut.feed(b"".join(wire[: ends[round(share * (len(ends) - 1))]]))
            assert cut.resumable, (route, body)
            cut.begin()
            received += cut.feed(b"".join(self.wire(route, body, bytes(cut.journal)))) + cut.finish()
            got = _events(received)
            if len(got) == len(expected):  # or a busy server has joined two outputs in one event
                return list(_compare(expected, got, "events", {}))
        return [f"{len(got)} events for {len(expected)}"]


def wrong_fields(served, requests, key="none", shares=(0, 0.45, 0.6, 1)):
    """Returns the differences by kind of request and place of the cut. The steps are slowed meanwhile."""
    port = EnginePort(served, key)
    cases = [(kind, share) for kind in requests for share in shares]
    slow = served.folder / "slow"
    slow.touch()
    try:
        with ThreadPoolExecutor(16) as pool:
            results = list(pool.map(lambda case: port.differences(*requests[case[0]], case[1]), cases))
    finally:
        slow.unlink()
    return {case: differences for case, differences in zip(cases, results, strict=True) if differences}


def _events(received):
    return [json.loads(line[5:]) for line in received.splitlines() if line.startswith(b"data: {")]


def _compare(expected, got, path, names):
    """An id that is first given after the cut is a new one, but must stand for the same thing throughout."""
    if isinstance(expected, dict) and isinstance(got, dict) and expected.keys() == got.keys():
        for key, value in expected.items():
            if key in _IDS and isinstance(value, str):
                if names.setdefault(value, got[key]) != got[key]:
                    yield f"{path}.{key}: {got[key]} for {names[value]}"
            elif not _CLOCKS.fullmatch(key):
                yield from _compare(value, got[key], f"{path}.{key}", names)
    elif isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got):
        for index, pair in enumerate(zip(expected, got, strict=True)):
            yield from _compare(*pair, f"{path}[{index}]", names)
    elif isinstance(expected, float) and isinstance(got, float):
        if not math.isclose(expected, got, abs_tol=1e-3):
            yield f"{path}: {got} for {expected}"
    elif expected != got:
        yield f"{path}: {got!r} for {expected!r}"
