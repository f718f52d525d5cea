"""A team of coding agents, from a seed: many turns on growing prefixes, pauses for tools, and some cold prompts."""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support.crowd import events
from tests.support.serve import Endpoint, prompt_of

Spelling = Callable[[list[int]], list[int] | str]


@dataclass(frozen=True)
class Load:
    agents: int = 10
    seconds: float = 150
    turn_every_s: float = 10  # for each agent, on average
    cold_every_s: float = 60
    cold_tokens: int = 100_000
    prefix_tokens: tuple[int, int] = (10_000, 50_000)  # the bounds of each agent's context at the start
    new_tokens: tuple[int, int] = (100, 4000)  # of a turn: the last answer and a tool's output
    output_tokens: tuple[int, int] = (30, 400)


@dataclass(frozen=True)
class Request:
    due_s: float
    prompt_tokens: int  # it has so many of its client's text
    output_tokens: int


@dataclass(frozen=True)
class Answer:
    sent_at: float
    first_token_at: float
    longest_gap_s: float
    ended_at: float

    @property
    def wait_s(self) -> float:
        return self.first_token_at - self.sent_at


def ask(endpoint: Endpoint, prompt: list[int] | str, output_tokens: int) -> Answer:
    sent_at = time.perf_counter()
    times = [time.perf_counter() for _ in events(endpoint, prompt, output_tokens)]
    return Answer(sent_at, times[0], longest_gap_s(times), times[-1])


def longest_gap_s(times: list[float]) -> float:
    return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)


def conversation(load: Load, rng: random.Random) -> list[Request]:
    """Return an agent's turns. They are due at fixed times, so that every contestant gets the same load."""
    tokens, due_s, turns = rng.randint(*load.prefix_tokens), rng.uniform(0, load.turn_every_s), []
    turns.append(Request(0, tokens, 1))
    while due_s < load.seconds:
        tokens += _log_uniform(rng, load.new_tokens)
        turns.append(Request(due_s, tokens, _log_uniform(rng, load.output_tokens)))
        due_s += load.turn_every_s * rng.uniform(0.4, 1.6)
    return turns


def cold_prompts(load: Load, rng: random.Random) -> list[Request]:
    count = max(1, int(load.seconds / load.cold_every_s))
    times = ((number + rng.uniform(0.1, 0.5)) * load.cold_every_s for number in range(count))
    return [Request(due_s, load.cold_tokens, _log_uniform(rng, load.output_tokens)) for due_s in times]


def run(
    endpoint: Endpoint, load: Load, seed: int, spell: Spelling = list, at_start: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Each agent's first prompt is in the cache before the clock starts. `spell` makes a prompt of token ids."""
    rng = random.Random(seed)
    agents = [conversation(load, rng) for _ in range(load.agents)]
    texts = [prompt_of(turns[-1].prompt_tokens, f"agent {seed} {number}") for number, turns in enumerate(agents)]
    colds = [(cold, prompt_of(cold.prompt_tokens, f"cold {seed} {cold.due_s}")) for cold in cold_prompts(load, rng)]
    for turns, text in zip(agents, texts, strict=True):
        endpoint.complete(spell(text[: turns[0].prompt_tokens]))
    at_start()
    started_at = time.perf_counter()

    def send(requests: list[Request], text: list[int]) -> list[Answer]:
        answers = []
        for request in requests:
            time.sleep(max(0, started_at + request.due_s - time.perf_counter()))
            answers.append(ask(endpoint, spell(text[: request.prompt_tokens]), request.output_tokens))
        return answers

    with ThreadPoolExecutor(len(agents) + len(colds)) as pool:
        talks = [pool.submit(send, turns[1:], text) for turns, text in zip(agents, texts, strict=True)]
        strangers = [pool.submit(send, [cold], text) for cold, text in colds]
    answers = [answer for talk in talks for answer in talk.result()]
    waits = [answer.wait_s for answer in answers]
    minutes = max(load.seconds, max(answer.ended_at for answer in answers) - started_at) / 60
    return {
        "turns_a_minute": len(answers) / minutes,
        "turn_median_s": statistics.median(waits),
        "turn_p95_s": statistics.quantiles(waits, n=20, method="inclusive")[-1],
        "turn_gap_s": max(answer.longest_gap_s for answer in answers),
        "cold_s": _longest_without_queueing([stranger.result()[0] for stranger in strangers]),
    }


def _longest_without_queueing(colds: list[Answer]) -> float:
    """A cold prompt's time counts from when the one before it has its first token."""
    waits, free_at = [], 0.0
    for cold in sorted(colds, key=lambda cold: cold.first_token_at):
        waits.append(cold.first_token_at - max(cold.sent_at, free_at))
        free_at = cold.first_token_at
    return max(waits)


def _log_uniform(rng: random.Random, bounds: tuple[int, int]) -> int:
    low, high = bounds
    return int(low * (high / low) ** rng.random())
