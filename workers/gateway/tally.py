"""What the gateway counts."""

import bisect
from dataclasses import dataclass, field

from tidegate.workers.gateway.directions import (
    ENGINE_ERROR_KINDS,
    FAILED_KINDS,
    FIRST_TOKEN_BUCKETS_S,
    GAP_BUCKETS_S,
    RESUMED_KINDS,
)


@dataclass
class Tally:
    problem: str = ""  # the last error in the gateway's own code
    kept_bytes: int = 0
    requests_total: int = 0
    held_total: int = 0
    resumed_total: dict[str, int] = field(default_factory=lambda: dict.fromkeys(RESUMED_KINDS, 0))
    failed_total: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAILED_KINDS, 0))
    first_tokens: list[int] = field(default_factory=lambda: [0] * (len(FIRST_TOKEN_BUCKETS_S) + 1))
    first_tokens_s: float = 0
    gaps: list[int] = field(default_factory=lambda: [0] * (len(GAP_BUCKETS_S) + 1))
    gaps_s: float = 0
    engine_errors_total: dict[str, int] = field(default_factory=lambda: dict.fromkeys(ENGINE_ERROR_KINDS, 0))

    def count_first_token(self, after_s: float) -> None:
        self.first_tokens[bisect.bisect_left(FIRST_TOKEN_BUCKETS_S, after_s)] += 1
        self.first_tokens_s += after_s
