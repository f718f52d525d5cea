"""Lines as the engines print them, with and without a client's text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.adapters.nans.ladder import RESTART_CAUSE
from tidegate.workers.engines.redaction import LEFT_OUT, condense, redact

SGLANG, VLLM = "[2026-03-01 10:00:00 DP0 TP1] ", "(APIServer pid=41) INFO 03-01 10:00:00 [request_logger.py:63] "
QUOTING = [
    SGLANG + "Receive: obj=GenerateReqInput(rid='a', text='{text}', input_ids={ids})",
    SGLANG + "Finish: obj=GenerateReqInput(rid='a'), out={{'text': '{text}', 'output_ids': {ids}}}",
    '{{"event": "request.received", "obj": {{"text": "{text}"}}}}',
    SGLANG + "Hit invalid grammar: key_string='{text}'",
    SGLANG + "Model attempted to call undefined function: {text}",
    VLLM + "Request cmpl-1 details: prompt: '{text}', prompt_token_ids: {ids}",
    VLLM + "Received request cmpl-1: params: SamplingParams(stop=['{text}'])",
    VLLM + "Generated response cmpl-1: output: '{text}', finish_reason: stop",
    VLLM + "Unexpected: grammar rejected tokens {ids} for request a",
    VLLM + "  Input should be a valid string [type=string_type, input_value='{text}']",
    VLLM + "ValueError: {text}",
    "RuntimeError: CUDA error: {text}",
    'INFO:     127.0.0.1:40 - "GET /generate?text={text} HTTP/1.1" 200 OK',
    "{text}",
    "{ids}",
    "(continued) KeyError, {ids}",
    '  File "/home/me/{text}/app.py", line 3, in main',
    "{text}Error: it has failed",
]


@pytest.mark.parametrize("line", QUOTING)
@settings(derandomize=True, max_examples=20, deadline=None)
@given(text=st.from_regex(r"Zq[a-z]{3}[ -~]{0,20}", fullmatch=True))
def test_no_text_and_no_token_id_is_left(line, text):
    shared = redact(line.format(text=text, ids=[90001, 90002]))
    assert "Zq" not in shared and "9000" not in shared and shared.endswith(LEFT_OUT)


@pytest.mark.parametrize(
    "line",
    [
        SGLANG + "Prefill batch, #new-seq: 1, #new-token: 1024, token usage: 0.02, cuda graph: False, input "
        "throughput (token/s): 912.50",
        VLLM + "Engine 000: Avg prompt throughput: 0.7 tokens/s, Running: 1 reqs, GPU KV cache usage: 0.3%",
        '(APIServer pid=41) INFO:     127.0.0.1:4000 - "POST /v1/chat/completions HTTP/1.1" 400 Bad Request',
        SGLANG + "Scheduler hit an exception: Traceback (most recent call last):",
        '  File "/opt/env/lib/python3.12/site-packages/sglang/srt/managers/scheduler.py", line 12, in run_batch',
        f"{RESTART_CAUSE}; launching again in 5 s",
        "[rank1]: torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
        "79.19 GiB of which 1.02 GiB is free.",
    ],
)
def test_statistics_frames_and_known_faults_stay_whole(line):
    assert redact(line) == line


def test_the_place_and_the_kind_of_an_error_stay_and_runs_of_unknown_lines_become_a_count():
    lines = [VLLM + "KeyError: 'a name'", "some", "more", "lines"]
    assert list(condense(map(redact, lines))) == [f"{VLLM}KeyError: {LEFT_OUT}", "[3 lines left out]"]
