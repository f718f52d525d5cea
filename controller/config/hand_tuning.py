"""The variables of hand-patched engines, turned into pins. Pure."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tidegate.adapters.protocol.levers import Lever
from tidegate.controller.config import units
from tidegate.controller.config.schema import Config
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES

MAX_EMPTY_CACHE_TOKENS = 1 << 30
UNBOUNDED_BYTES = 1 << 40
RELEASE = "DSV41_PREFILL_EMPTY_CACHE_TOKENS"
CHUNKED = "DSV41_INDEXER_CHUNKED"
LOGITS = "DSV41_INDEXER_LOGITS_BUDGET_BYTES"
_SWITCH = {"1": 1, "true": 1, "on": 1, "yes": 1, "0": 0, "false": 0, "off": 0, "no": 0}


@dataclass(frozen=True)
class HandTuning:
    pins: Mapping[str, int] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)  # by knob: where its pin came from
    engine_env: dict[str, str] = field(default_factory=dict)  # in place of the operator's values


def take_over(config: Config) -> HandTuning:
    """Turn the variables into pins. The user's own adapters may read them, so with any of those they are left alone."""
    if config.adapters or Lever.KNOBS not in config.levers:
        return HandTuning()
    for index, node in enumerate(config.placement):
        for name in (RELEASE, CHUNKED, LOGITS):
            if name in node.env:
                raise Refusal(f"placement[{index}].env: {name} becomes a pin for all ranks; move it to `env`")
    engine = ENGINES[config.engine]
    env = config.env

    def read(name: str, parse: Callable[[str], int]) -> int | None:
        try:
            return parse(env[name].strip()) if name in env else None
        except ValueError as error:
            raise Refusal(f"env: {name}: {error}") from None

    release = read(RELEASE, _threshold)
    chunked = read(CHUNKED, _switch)
    logits = read(LOGITS, units.parse_bytes)
    pins: dict[str, int] = {}
    variables: dict[str, str] = {}

    def pin(knob: str, value: int, variable: str) -> None:
        pins[knob] = value
        variables[knob] = variable

    if release is not None:
        pin("empty_cache_tokens", release, RELEASE)
    if chunked == 0 or logits == 0:
        name = CHUNKED if chunked == 0 else LOGITS
        if not engine.takes_unbounded_logits:
            raise Refusal(f"env: {name}: {engine.name} always scores in tiles; give {LOGITS} a size")
        pin("logits_budget_bytes", UNBOUNDED_BYTES, name)
    elif logits:
        pin("logits_budget_bytes", logits, LOGITS)
    elif chunked:
        pin("logits_budget_bytes", engine.logits_bytes, CHUNKED)
    if "logits_budget_bytes" in pins and config.prefill.max_logits_bytes:
        name = variables["logits_budget_bytes"]
        raise Refusal(f"env: {name} and prefill.max_logits_bytes both set the logits budget; keep one")
    for_engine = {RELEASE: 0, CHUNKED: chunked, LOGITS: logits}  # a patched engine releases unless it is told not to
    return HandTuning(pins, variables, {name: str(value) for name, value in for_engine.items() if name in env})


def _threshold(text: str) -> int:
    if (tokens := units.parse_tokens(text)) > MAX_EMPTY_CACHE_TOKENS:
        raise ValueError(f"it must be at most {MAX_EMPTY_CACHE_TOKENS}; 0 is off")
    return tokens


def _switch(text: str) -> int:
    if text.lower() not in _SWITCH:
        raise ValueError(f"{text!r} is not 0 or 1")
    return _SWITCH[text.lower()]
