"""Whether cached prompts get the same answers while the cache changes its size."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.resize_gpu.pair import Pair, Result
from tests.support import resizing
from tests.support.serve import prompt_of

OUTPUT_TOKENS = 48


def outputs(pair: Pair) -> Result:
    """The prompts lie all over a full cache. One client's steps are the same whatever the timing."""

    def output(prompt: list[int]) -> Result:
        (choice,) = served.complete(prompt, OUTPUT_TOKENS, logprobs=1)["choices"]
        return {"text": choice["text"], "logprobs": choice["logprobs"]["token_logprobs"]}

    small, served = pair.least_tokens, pair.served
    pair.resize(large := min(8 * small, pair.boot_tokens))
    prompts = [prompt_of(min(3000, small // 16), seed) for seed in range(8)]
    for number, prompt in enumerate(prompts):
        pair.fill(large // 10, number)
        served.complete(prompt)
    _, expected, again = ([*map(output, prompts)] for _ in range(3))  # the first may miss
    with _resizing(pair, small, large):
        disturbed = [*map(output, prompts * 2)]
    with resizing.under_load(served, prompts, OUTPUT_TOKENS, clients=8) as answers, _resizing(pair, small, large):
        time.sleep(3)
    others = [output(prompt_of(len(prompt) // 2, "other") + prompt[len(prompt) // 2 :]) for prompt in prompts]
    return {
        "with_another_first_half": _distance(others, expected),  # or a wrong cache would not show either
        "undisturbed": _distance(again, expected),
        "resized": _distance(disturbed, expected * 2),
        "served_to_eight_clients": len(answers),
        "restarts": pair.status().restarts,
    }


@contextlib.contextmanager
def _resizing(pair: Pair, *sizes: int) -> Iterator[None]:
    over = threading.Event()

    def change() -> None:
        for tokens in itertools.takewhile(lambda _: not over.wait(0.3), itertools.cycle(sizes)):
            pair.resize(tokens)

    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        try:
            yield
        finally:
            over.set()
        changing.result()


def _distance(ours: list[Result], theirs: list[Result]) -> Result:
    same = [(answer, other) for answer, other in zip(ours, theirs, strict=True) if answer["text"] == other["text"]]
    apart = (abs(a - b) for answer, other in same for a, b in zip(answer["logprobs"], other["logprobs"], strict=True))
    return {"same_text": f"{len(same)} of {len(ours)}", "logprobs_off_by": max(apart, default=None)}
