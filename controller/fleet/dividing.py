"""Divide the memory that models share among their KV caches. Pure.

Each cache keeps one context. The rest goes first to the models that are at work, then to the idle ones' prefixes.
"""

import collections
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.adapters.memory.profile import TOLERATED_SHORTFALL
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.controller.cluster.seating import Place

Bytes = Mapping[Place, float]


class Appetite(enum.Enum):
    IDLE = enum.auto()
    BUSY = enum.auto()  # its cache is large enough
    HUNGRY = enum.auto()


@dataclass(frozen=True)
class Cache:
    token_bytes: Bytes  # what a token takes in each memory
    least_tokens: int
    most_tokens: int
    present_tokens: int
    granted_tokens: int
    appetite: Appetite = Appetite.IDLE


def divide(caches: Mapping[int, Cache], sure_bytes: Bytes, most_bytes: Bytes, is_exact: bool = False) -> dict[int, int]:
    """Return each cache's grant. A cache grows only into memory that the others have already given up.

    `sure_bytes` and `most_bytes` are the least and the most that all caches together could lately have had. So noise
    moves nothing. Unless it `is_exact`, neither does a small difference.
    """
    granted = {number: cache.granted_tokens for number, cache in caches.items()}
    left = _left(caches, granted, most_bytes)
    short = {place for place, size in left.items() if size < -abs(most_bytes[place]) * TOLERATED_SHORTFALL}
    for number, tokens in _fair(caches, most_bytes).items():
        is_clearly_less = tokens < granted[number] * (1 - CLEAR_DIFFERENCE)
        if is_exact or is_clearly_less or short & caches[number].token_bytes.keys():
            granted[number] = min(granted[number], tokens)

    sizes = {number: float(max(granted[number], cache.present_tokens)) for number, cache in caches.items()}
    fair = _fair(caches, sure_bytes)
    _fill(caches, sizes, fair, _left(caches, sizes, sure_bytes))
    for number, cache in caches.items():
        tokens = min(fair[number], math.floor(sizes[number]))
        gain_tokens = tokens - granted[number]
        if any(
            gain_tokens * size > abs(sure_bytes[place]) * TOLERATED_SHORTFALL
            for place, size in cache.token_bytes.items()
        ):
            granted[number] = tokens
    return granted


def taken_bytes(caches: Mapping[int, Cache], tokens: Mapping[int, float]) -> dict[Place, float]:
    taken: dict[Place, float] = collections.defaultdict(float)
    for number, cache in caches.items():
        for place, size in cache.token_bytes.items():
            taken[place] += tokens[number] * size
    return taken


def _fair(caches: Mapping[int, Cache], capacity: Bytes) -> dict[int, int]:
    sizes = {number: float(cache.least_tokens) for number, cache in caches.items()}
    left = _left(caches, sizes, capacity)
    at_work = {
        number: cache.most_tokens if cache.appetite is Appetite.HUNGRY else cache.granted_tokens
        for number, cache in caches.items()
        if cache.appetite is not Appetite.IDLE
    }
    _fill(caches, sizes, at_work, left)
    _fill(caches, sizes, {number: cache.granted_tokens for number, cache in caches.items()}, left)
    _fill(caches, sizes, {number: cache.most_tokens for number, cache in caches.items()}, left)
    return {number: round(size) for number, size in sizes.items()}


def _left(caches: Mapping[int, Cache], tokens: Mapping[int, float], capacity: Bytes) -> dict[Place, float]:
    return {place: capacity[place] - size for place, size in taken_bytes(caches, tokens).items()}


def _fill(
    caches: Mapping[int, Cache], sizes: dict[int, float], limits: Mapping[int, int], left: dict[Place, float]
) -> None:
    """Add the same bytes to each of those caches, until it is at its limit or one of its memories is used up."""
    while growing := {
        number: caches[number]
        for number, limit in limits.items()
        if sizes[number] < limit - 0.5 and all(left[place] >= 1 for place in caches[number].token_bytes)
    }:
        tokens_per_byte = {number: 1 / max(cache.token_bytes.values()) for number, cache in growing.items()}
        rates = taken_bytes(growing, tokens_per_byte)
        step_bytes = min(
            *(left[place] / rate for place, rate in rates.items()),
            *((limits[number] - sizes[number]) / rate for number, rate in tokens_per_byte.items()),
        )
        for number, rate in tokens_per_byte.items():
            sizes[number] += step_bytes * rate
        for place, rate in rates.items():
            left[place] -= step_bytes * rate
