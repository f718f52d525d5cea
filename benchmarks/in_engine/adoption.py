"""Print how long SGLang's real prefix cache takes to adopt a full index, for several kinds of traffic."""

import json
import random
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from tests.support.in_engine import sglang_kept
from tests.support.in_engine.kept_runs import SeededRun
from tests.support.in_engine.sglang_kept import Case, Rank, torch
from tidegate.adapters.sglang.keeping.entries import entries_of

CACHE_TOKENS = 1_000_000

Insertion = tuple[list[int], int]  # a prefix, and its first new token


def text(tokens: int) -> list[int]:
    return random.choices(range(100_000), k=tokens)


def long_prompts() -> Iterator[Insertion]:
    while True:
        yield text(100_000), 0


def short_requests() -> Iterator[Insertion]:
    while True:
        yield text(130), 0


def agents() -> Iterator[Insertion]:
    """Ten agents take turns. An answer's reasoning is not in the next prompt, so each leaves a dead end."""
    conversations = [text(20_000) for _ in range(10)]
    yield from ((conversation, 0) for conversation in conversations)
    while True:
        for conversation in conversations:
            start = len(conversation)
            conversation += text(400)
            yield conversation + text(150), start


def adoption_s(traffic: Callable[[], Iterator[Insertion]]) -> dict[str, Any]:
    run = SeededRun(0)

    def boot() -> Rank:
        return Rank(0, run.next_settings("sglang", ranks=1), Case(1), CACHE_TOKENS, 0, lambda answer: [answer])

    with tempfile.TemporaryDirectory() as run.folder:
        (first := boot()).adopt()
        page, requests = 1, 0
        for tokens, start in traffic():
            end_page = page + len(tokens) - start
            if end_page > CACHE_TOKENS + 1:
                break
            first.kept.publish(torch.arange(page, end_page), entries_of(array("q", tokens), start, 1, 0, page))
            page, requests = end_page, requests + 1
        second, started_at = boot(), time.perf_counter()
        second.adopt()
        seconds, outcome = time.perf_counter() - started_at, second.kept.state.adoption
        run.holder.clear()
    return {
        "requests": requests,
        "tokens": page - 1,
        "adopted_tokens": outcome.tokens,
        "seconds": round(seconds - outcome.mapping_s - outcome.checking_s, 2),
    }


if __name__ == "__main__":
    random.seed(0)
    sglang_kept.MOST_TOKENS = CACHE_TOKENS
    sglang_kept.set_up()
    print(json.dumps({traffic.__name__: adoption_s(traffic) for traffic in (long_prompts, agents, short_requests)}))
