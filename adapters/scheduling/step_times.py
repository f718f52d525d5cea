"""How long a prefill step takes, as learned from real steps. Pure.

A step's time is a sum of six terms, each a rate times an amount of work. A Kalman filter follows the rates in relative
terms, so they stay positive. It uses only arithmetic that rounds alike on every host, since all ranks must agree.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

LEAST_TOKENS = 256  # a smaller step leaves much of a GPU idle and reaches few experts, so it says little about a chunk
FIRST_VARIANCE = 1.0  # of each rate, and as much again of all together
NOISE_VARIANCE = 0.01  # one step's time is off by about a tenth
DRIFT_VARIANCE = 0.002  # what a rate's variance grows by with each step
OUTLIER_DEVIATIONS = 3
BUSY_ROWS = 512  # attention over fewer leaves a GPU partly idle, and some kernels work in waves of about so many
LEAST_PREFIX_ROWS = 64  # reading a prefix counts as so many rows of attention, since a rate near zero could never grow


class Work(NamedTuple):
    """What a step does. The same fields hold the seconds that one of each takes."""

    steps: float = 0
    tokens: float = 0
    attended_pairs: float = 0
    prefix_tokens: float = 0  # these are read in each step, however small its chunk is
    decodes: float = 0  # the requests that decode in the same step
    idle_pairs: float = 0  # of the rows that its chunks lack to a multiple of BUSY_ROWS


def work_of(chunks: Iterable[tuple[int, int]], decodes: int = 0) -> Work:
    """Add up a step from the prefix and the new tokens of each of its prompts."""
    tokens = attended_pairs = prefix_tokens = idle_pairs = 0
    for done_tokens, new_tokens in chunks:
        tokens += new_tokens
        attended_pairs += new_tokens * (done_tokens + new_tokens // 2)
        prefix_tokens += done_tokens
        idle_pairs += -new_tokens % BUSY_ROWS * done_tokens
    return Work(1, tokens, attended_pairs, prefix_tokens, decodes, idle_pairs)


Matrix = tuple[tuple[float, ...], ...]
_TERMS = range(len(Work._fields))
_FIRST_RATES = Work(0.005, 4e-5, 1.5e-9, 3e-8, 5e-5, 7e-10)  # roughly a small model on a large GPU
_FIRST_COVARIANCE = tuple(tuple(FIRST_VARIANCE * (1 + (row == column)) for column in _TERMS) for row in _TERMS)


@dataclass(frozen=True)
class StepTimes:
    rates: Work = _FIRST_RATES
    covariance: Matrix = _FIRST_COVARIANCE
    is_measured: bool = False
    was_slow: bool = False  # the last step took far longer than expected

    def seconds(self, work: Work) -> float:
        return _dot(self.rates, work)

    def overhead_s(self, prefix_tokens: int) -> float:
        """Return what one more step on that prefix costs, whatever its size."""
        return self.rates.steps + self.rates.prefix_tokens * prefix_tokens

    def after(self, work: Work, seconds: float) -> "StepTimes":
        """Learn from a step. One that is far too slow, as when it compiles a kernel, counts only if the next is too."""
        if work.tokens < LEAST_TOKENS or seconds <= 0:
            return self
        expected_s = self.seconds(work)
        parts = [rate * amount / expected_s for rate, amount in zip(self.rates, work, strict=True)]
        spread = [_dot(row, parts) for row in self.covariance]
        variance = _dot(spread, parts) + NOISE_VARIANCE
        error, most_error = _change(seconds / expected_s), OUTLIER_DEVIATIONS * math.sqrt(variance)
        is_slow = error > most_error
        if is_slow and self.is_measured and not self.was_slow:
            return replace(self, was_slow=True)
        if abs(error) > most_error:  # more than the terms can explain, so all rates move alike
            scale = _factor(math.copysign(min(abs(error) - most_error, OUTLIER_DEVIATIONS), error))
            error = math.copysign(most_error, error)
        else:
            scale = 1
        rates = Work(*(scale * self.rates[term] * _factor(error * spread[term] / variance) for term in _TERMS))
        rates = rates._replace(prefix_tokens=max(rates.prefix_tokens, LEAST_PREFIX_ROWS * rates.attended_pairs))
        return StepTimes(rates, _narrowed(self.covariance, spread, variance), True, is_slow)


def _narrowed(covariance: Matrix, spread: list[float], variance: float) -> Matrix:
    def entry(row: int, column: int) -> float:
        value = covariance[row][column] - spread[row] * spread[column] / variance
        drifts = row == column and value < FIRST_VARIANCE
        return value + DRIFT_VARIANCE if drifts else value

    return tuple(tuple(entry(row, column) for column in _TERMS) for row in _TERMS)


def _change(factor: float) -> float:
    """Stand in for a logarithm: doubling is 1, and halving is -1."""
    return factor - 1 if factor >= 1 else 1 - 1 / factor


def _factor(change: float) -> float:
    return 1 + change if change >= 0 else 1 / (1 - change)


def _dot(left: Iterable[float], right: Iterable[float]) -> float:
    return math.fsum(a * b for a, b in zip(left, right, strict=True))
