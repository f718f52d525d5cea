"""One model, under Tidegate and in stock."""

import time
from typing import Any, NamedTuple

from benchmarks.harness import GIB
from benchmarks.stock import Stock
from tests.support.serve import Endpoint, Served, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

Result = dict[str, Any]
FLOOR_BYTES, FILL_TOKENS = GIB, 4000


class Heat(NamedTuple):
    start_s: float  # of a batch that ends as soon as it decodes
    whole_s: float


class Pair:
    """The size stays pinned unless a part leaves it to the tuner."""

    def __init__(self, served: Served, admin: Any, stock: Stock, python: str) -> None:
        self.served, self._admin, self.stock, self.python = served.ready(), admin, stock, python
        status = self.status()
        self.context_tokens: int = status.context_tokens
        self.chunk_tokens: int = status.knobs.chunk_tokens
        self.least_tokens: int = status.kv_cache.min_tokens
        self.boot_tokens: int = status.kv_cache.boot_tokens
        self.token_bytes = self._measure_token_bytes()
        self.heats: list[tuple[Heat, Heat]] = []  # Tidegate's and stock's
        self.freed_at = 0.0
        self.resize(self.boot_tokens)
        self.stock_booted = stock.boots()

    def status(self) -> Any:
        return self._admin.GetStatus(pb.GetStatusRequest())

    def reserve_bytes(self) -> int:
        """What the budget now keeps for the steps."""
        (budget,) = self.served.json("budget")["ranks"]
        return sum(item["bytes"] for item in budget["items"] if item["name"] in ("transient", "allocator_slack"))

    def resize(self, tokens: int) -> None:
        self._admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(kv_tokens=tokens)))

    def leave_to_tuner(self) -> None:
        self._admin.SetKnobs(pb.SetKnobsRequest(unpin=["kv_tokens"]))

    def fill(self, tokens: int, seed: object) -> None:
        """With prefixes that nobody asks for again."""
        self.served.complete([prompt_of(FILL_TOKENS, f"{seed} {n}") for n in range(max(1, tokens // FILL_TOKENS))])

    def _measure_token_bytes(self) -> float:
        """The budget goes by the engine's estimate, which can be too high."""
        self.resize(self.least_tokens)
        return float(self.status().kv_cache.returned_bytes / (self.boot_tokens - self.least_tokens))


def seconds(engine: Endpoint, prompts: Any, output_tokens: int) -> float:
    started = time.perf_counter()
    engine.complete(prompts, output_tokens)
    return round(time.perf_counter() - started, 4)
