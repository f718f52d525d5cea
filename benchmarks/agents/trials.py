"""One long prompt alone and beside other clients, and a saturated batch."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.agents.team import ask, longest_gap_s
from tests.support.crowd import streaming
from tests.support.serve import Endpoint, prompt_of

SHORT_TOKENS = 300
SHORT_EVERY_S = 0.5
STREAM_ALONE_S = 2
BATCH_PROMPT_TOKENS, BATCH_OUTPUT_TOKENS = 512, 128


def alone(endpoint: Endpoint, long_tokens: int) -> dict[str, float]:
    """The quickest of three counts, since the first may compile kernels."""
    long = [ask(endpoint, prompt_of(long_tokens, f"alone {number}"), 1) for number in range(3)]
    short = [ask(endpoint, prompt_of(SHORT_TOKENS, f"alone short {number}"), 1) for number in range(3)]
    return {"long_alone_s": min(a.wait_s for a in long), "short_alone_s": min(a.wait_s for a in short)}


def beside(endpoint: Endpoint, long_tokens: int, stream_tokens: int) -> dict[str, float]:
    """A stream runs, and short prompts keep coming, while a long prompt is computed."""
    long_prompt, shorts = prompt_of(long_tokens, "beside"), []
    with streaming(endpoint, prompt_of(20, "stream"), stream_tokens) as pieces, ThreadPoolExecutor(256) as pool:
        time.sleep(STREAM_ALONE_S)
        long = pool.submit(ask, endpoint, long_prompt, 1)
        for number in itertools.count():
            time.sleep(SHORT_EVERY_S)
            if long.done() and shorts:
                break
            shorts.append(pool.submit(ask, endpoint, prompt_of(SHORT_TOKENS, f"beside {number}"), 1))
        waits = [short.result().wait_s for short in shorts]
        quiet_at = time.perf_counter()
        time.sleep(STREAM_ALONE_S)
    times, answer = [at for at, _ in pieces], long.result()
    assert times[-1] > quiet_at + STREAM_ALONE_S, "the stream has ended too soon"

    def rate(start: float, seconds: float) -> float:
        return sum(start < at < start + seconds for at in times) / seconds

    # A stream slows down as it grows, so its own speed is taken before and after.
    rate_alone = statistics.mean(rate(start, STREAM_ALONE_S) for start in (times[0], quiet_at))
    return {
        "long_beside_s": answer.wait_s,
        "stream_gap_s": longest_gap_s(times),
        "stream_speed": rate(answer.sent_at, answer.wait_s) / rate_alone,
        "short_median_s": statistics.median(waits),
        "short_longest_s": max(waits),
    }


def saturated(endpoint: Endpoint, requests: int) -> dict[str, float]:
    """All prompts go in one request, so that the client costs nothing. The quickest of three rounds counts."""
    seconds = []
    for round_number in range(3):
        prompts = [prompt_of(BATCH_PROMPT_TOKENS, f"batch {round_number} {number}") for number in range(requests)]
        started_at = time.perf_counter()
        endpoint.complete(prompts, BATCH_OUTPUT_TOKENS)
        seconds.append(time.perf_counter() - started_at)
    return {"batch_tokens_a_second": requests * BATCH_OUTPUT_TOKENS / min(seconds)}
