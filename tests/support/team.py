"""Clients that stream one greedy answer after another, and know what each must be."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support.serve import eventually, prompt_of


@dataclass(frozen=True)
class Answer:
    text: str
    longest_wait_s: float  # for its first token, or between two


class Team:
    def __init__(self, served, clients=32, prompt_tokens=100, answer_tokens=60):
        self._served, self._answer_tokens = served, answer_tokens
        self._prompts = [prompt_of(prompt_tokens, seed) for seed in range(clients)]
        self._prompts = [[token for token in prompt if token != 511] for prompt in self._prompts]  # the fatal one
        self.answers = [[] for _ in self._prompts]
        self.expected = [answer.text for answer in self.ask_once()]

    def ask_once(self):
        with ThreadPoolExecutor(len(self._prompts)) as pool:
            return list(pool.map(self._ask, self._prompts))

    @contextlib.contextmanager
    def working(self):
        """Every client has begun before the body, and every text must be the undisturbed one."""
        is_over, begun = threading.Event(), set()
        self.answers = [[] for _ in self._prompts]

        def repeat(client):
            while not is_over.is_set():
                self.answers[client].append(self._ask(self._prompts[client], lambda: begun.add(client)))

        with ThreadPoolExecutor(len(self._prompts)) as pool:
            clients = [pool.submit(repeat, client) for client in range(len(self._prompts))]
            try:
                eventually(lambda: len(begun) == len(clients) or any(client.done() for client in clients))
                yield self
            finally:
                is_over.set()
        for client, answers, expected in zip(clients, self.answers, self.expected, strict=True):
            client.result()
            assert {answer.text for answer in answers} == {expected}

    def _ask(self, prompt, on_token=lambda: None):
        body = {"model": self._served.model, "prompt": prompt, "max_tokens": self._answer_tokens, "stream": True}
        texts, times = [], [time.monotonic()]
        with self._served.open("/v1/completions", body | {"temperature": 0, "ignore_eos": True}) as response:
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                assert "error" not in event, event
                texts.append(event["choices"][0]["text"])
                times.append(time.monotonic())
                on_token()
        return Answer("".join(texts), max(later - earlier for earlier, later in itertools.pairwise(times)))
