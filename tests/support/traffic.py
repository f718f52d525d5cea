"""What a real engine's work must look like in `status`, `top`, the metrics and the request log."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support import streams
from tests.support.serve import TIDEGATE, eventually, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

LOG = {"request_log": "requests.jsonl"}
PROMPT_TOKENS, OUTPUT_TOKENS = 1800, 12


def check_a_cold_and_a_cached_prompt(served, slow, key="none"):
    """`slow` is the file that slows the steps down."""

    def totals():
        return [served.metric(f"tidegate_{kind}_tokens_total").get(0) for kind in ("prompt", "cached", "output")]

    def half_done():
        prefills = admin.GetStatus(pb.GetStatusRequest()).activity.prefills
        return [prefill for prefill in prefills if 0 < prefill.done_tokens < prefill.prompt_tokens == PROMPT_TOKENS]

    def is_idle():
        status = admin.GetStatus(pb.GetStatusRequest())
        return status.HasField("activity") and not (status.activity.decoding_requests or status.activity.prefills)

    def logged():
        lines = map(json.loads, (served.folder / LOG["request_log"]).read_text().splitlines())
        return [line for line in lines if line["prompt_tokens"] == PROMPT_TOKENS]

    prompt = prompt_of(PROMPT_TOKENS, seed=27)
    request = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "extra_body": {"ignore_eos": True}}
    status = served.json("status")
    earlier_chunk = status["knobs"]["chunk_tokens"] if "chunk_tokens" in status["pinned"] else "auto"
    served.set("chunk_tokens=256")
    with ThreadPoolExecutor() as pool, served.stub() as admin, streams.client(served, key) as client:
        eventually(is_idle)
        before = totals()
        slow.write_text("0.4")
        try:
            cold = pool.submit(streams.read, client, served.model, request)
            eventually(half_done, 30, every_s=0.1)
        finally:
            slow.unlink()
        cold.result()
        usage = client.completions.create(model=served.model, **request).usage
    served.set(f"chunk_tokens={earlier_chunk}")

    cached_tokens = usage.prompt_tokens_details.cached_tokens
    assert cached_tokens > PROMPT_TOKENS / 2
    stream, whole = eventually(lambda: len(logged()) == 2 and logged())
    assert (stream["cached_tokens"], whole["cached_tokens"]) == (0, cached_tokens)
    assert stream["output_tokens"] == whole["output_tokens"] == OUTPUT_TOKENS
    assert stream["first_token_s"] > 0.4 and whole["first_token_s"] is None
    least = [2 * PROMPT_TOKENS, cached_tokens, 2 * OUTPUT_TOKENS]

    def surplus():
        return [new - old - tokens for new, old, tokens in zip(totals(), before, least, strict=True)]

    eventually(lambda: min(surplus()) >= 0, 10)
    assert max(surplus()) < OUTPUT_TOKENS  # a health check may generate a token

    with subprocess.Popen([*TIDEGATE, "top", "--admin", served.admin], stdout=subprocess.PIPE, text=True) as top:
        frame = ""
        while "reserved, last" not in frame and (line := top.stdout.readline()):
            frame += line
        top.terminate()
    assert all(text in frame for text in ("0 waiting", "were hits", "first token after", "key, last minute")), frame
