"""Which pins would override the values that an apply changes. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass

from tidegate.controller.config import hand_tuning
from tidegate.controller.tuning.knobs import KV_TOKENS, LOGITS, MAX_PAUSE, PREFILL_SHARE
from tidegate.controller.tuning.pins import Values

_KNOB_BY_KEY = {
    "prefill.max_chunk_tokens": "chunk_tokens",
    "prefill.max_logits_bytes": LOGITS,
    "prefill.max_pause_s": MAX_PAUSE,
    "prefill.share": PREFILL_SHARE,
    "memory.kv": KV_TOKENS,
    "memory.fraction": KV_TOKENS,
    "memory.floor": "floor_bytes",
    f"env.{hand_tuning.RELEASE}": "empty_cache_tokens",
    f"env.{hand_tuning.CHUNKED}": LOGITS,
    f"env.{hand_tuning.LOGITS}": LOGITS,
}


@dataclass(frozen=True)
class OverridingPin:
    knob: str
    value: float | None  # None is `auto`, which hides the config's own pin
    key: str

    def __str__(self) -> str:
        value = "auto" if self.value is None else self.value
        return f"the new {self.key} takes the place of `set {self.knob}={value}`, which is lifted"


def overriding_pins(changed_keys: Iterable[str], pins: Values) -> list[OverridingPin]:
    keys = {_KNOB_BY_KEY[key]: key for key in changed_keys if key in _KNOB_BY_KEY}
    return [OverridingPin(knob, pins[knob], key) for knob, key in keys.items() if knob in pins]
