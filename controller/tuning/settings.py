"""What tuning takes from the config."""

from dataclasses import dataclass, field

from tidegate.controller.config.hand_tuning import HandTuning


@dataclass(frozen=True)
class TuningSettings:
    engine_logits_bytes: int  # the engine's own budget
    min_chunk_tokens: int | None = None
    has_indexer: bool = True
    hand_tuning: HandTuning = field(default_factory=HandTuning)
    prometheus_url: str | None = None
    max_pause_s: float | None = None  # None is auto
    prefill_share: float = 1
