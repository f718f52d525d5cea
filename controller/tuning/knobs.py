"""The live settings: their names, their ranges, and who decides each. Pure."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tidegate.controller.config import units
from tidegate.controller.config.hand_tuning import MAX_EMPTY_CACHE_TOKENS, UNBOUNDED_BYTES
from tidegate.controller.config.schema import PAUSE_BOUNDS_S, SHARE_BOUNDS
from tidegate.controller.errors import Refusal, suggest

LOGITS, KV_TOKENS = "logits_budget_bytes", "kv_tokens"
MAX_PAUSE, PREFILL_SHARE = "max_pause_s", "prefill_share"
PARSERS: dict[str, Callable[[str], float]] = {
    "chunk_tokens": units.parse_tokens,
    "empty_cache_tokens": units.parse_tokens,
    "empty_cache_slack_bytes": units.parse_bytes,
    "logits_budget_bytes": units.parse_bytes,
    "floor_bytes": units.parse_bytes,
    "kv_tokens": units.parse_tokens,
    MAX_PAUSE: units.parse_number,
    PREFILL_SHARE: units.parse_number,
}


@dataclass(frozen=True)
class Range:
    low: int
    high: int
    step: int = 1
    note: str = ""

    def __contains__(self, value: float) -> bool:
        return isinstance(value, int) and self.low <= value <= self.high and value % self.step == 0

    def __str__(self) -> str:
        multiple = f" in multiples of {self.step}" if self.step > 1 else ""
        return f"{self.low} to {self.high}{multiple}" + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class Interval:
    """The range of a knob that need not be a whole number."""

    low: float
    high: float

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low} to {self.high}"


Ranges = Mapping[str, Range | Interval]
SCHEDULING_RANGES = {MAX_PAUSE: Interval(*PAUSE_BOUNDS_S), PREFILL_SHARE: Interval(*SHARE_BOUNDS)}


def knob_ranges(
    max_chunk_tokens: int, min_chunk_tokens: int | None, alignment: int, memory_bytes: int, logits_bytes: int | None
) -> dict[str, Range]:
    """`alignment` is the running engine's, which may not be the one it was launched with.

    `logits_bytes` is what the probe ran with, or None for a build that has no hook for it.
    """
    low, high = -(-(min_chunk_tokens or 1) // alignment) * alignment, max_chunk_tokens // alignment * alignment
    if low > high:
        raise Refusal(
            f"prefill: the engine aligns chunks to {alignment} tokens, and no multiple of that lies between "
            f"min_chunk_tokens and max_chunk_tokens ({max_chunk_tokens}); raise max_chunk_tokens to {low}"
        )
    return {
        "chunk_tokens": Range(low, high, alignment, "the ceiling is the budget's" if low < high else "fixed at launch"),
        "empty_cache_tokens": Range(0, MAX_EMPTY_CACHE_TOKENS, note="0 is off"),
        "empty_cache_slack_bytes": Range(0, UNBOUNDED_BYTES, note="0 is off"),
        **(
            {"logits_budget_bytes": Range(units.MIB, logits_bytes, note="the ceiling is fixed at launch")}
            if logits_bytes
            else {}
        ),
        "floor_bytes": Range(0, memory_bytes, note="the memory of the smallest rank"),
    }


def repin(
    pins: Mapping[str, float], pin: Mapping[str, float], unpin: Iterable[str], ranges: Ranges
) -> dict[str, float]:
    """Return the pins after these changes, or refuse all of them."""
    freed = set(unpin)
    problems = [unknown_knob(name) for name in sorted((freed - set(PARSERS)) | set(pin)) if name not in ranges]
    problems += [f"{name} is both pinned and set to auto" for name in sorted(freed & set(pin))]
    problems += [
        f"{name}={value} is refused; allowed: {ranges[name]}"
        for name, value in pin.items()
        if name in ranges and value not in ranges[name]
    ]
    if problems or not (pin or freed):
        raise Refusal(*problems or ["no knob was named"])
    return {name: value for name, value in {**pins, **pin}.items() if name not in freed}


def parse_assignments(assignments: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """Turn the command line's `KNOB=VALUE`s into the knobs to pin and those to free."""
    pin: dict[str, float] = {}
    unpin: list[str] = []
    for assignment in assignments:
        typed, equals, value = (part.strip() for part in assignment.partition("="))
        name = typed.replace("-", "_")
        if not equals:
            raise Refusal(f"{assignment!r} is not KNOB=VALUE")
        if name not in PARSERS:
            raise Refusal(unknown_knob(name))
        if name in pin or name in unpin:
            raise Refusal(f"{name} is given twice")
        try:
            if value.lower() == "auto":
                unpin.append(name)
            else:  # a negative value goes to the controller, whose refusal has the range
                pin[name] = -PARSERS[name](value[1:]) if value.startswith("-") else PARSERS[name](value)
        except ValueError as error:
            raise Refusal(f"{name}: {error}") from None
    return pin, unpin


def unknown_knob(name: str) -> str:
    if name in PARSERS:
        return f"{name} needs a hook in the engine's build and, in guard mode, prefill.max_logits_bytes at launch"
    return f"{name} is not a knob; {suggest(name, PARSERS)}"
