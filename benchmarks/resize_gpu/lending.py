"""How much the cache borrows with short prompts only, and what that costs the prompts."""

import secrets
import statistics
import time

from benchmarks.harness import MIB
from benchmarks.resize_gpu.trial import Result, Trial, seconds
from tests.support.serve import prompt_of
from tidegate.controller.tuning.cache_policy import LENDING

SHORT_TOKENS, REPEATS = 1000, 3  # a longer one would recall the loan of GLM-5.2


def before_a_loan(trial: Trial) -> None:
    """It ends with long prompts, which may leave tensors in their workspace."""
    trial.resize(trial.boot_tokens)
    _prompt_s(trial, trial.context_tokens)
    trial.loans.append({"pinned_short_s": _short_prompt_s(trial), "pinned_long_s": _long_prompt_s(trial, REPEATS)})
    trial.leave_to_tuner()


def after_a_loan(trial: Trial) -> None:
    time.sleep(max(0, trial.tuned_since + LENDING.least_s + 3 - time.monotonic()))
    trial.served.complete([prompt_of(200, secrets.token_hex()) for _ in range(2)], 64)
    trial.loans[-1] |= {"short_s": _short_prompt_s(trial), "lent_tokens": trial.status().kv_cache.lent_tokens}
    trial.loans[-1] |= {"long_s": _long_prompt_s(trial, 1)}
    trial.resize(trial.boot_tokens)


def loans(trial: Trial) -> Result:
    room_bytes = trial.boot_room_bytes
    return {
        "room_mib": room_bytes // MIB,
        "lent_of_room": [round(own["lent_tokens"] * trial.token_bytes / room_bytes, 2) for own in trial.loans],
        "long_prompt": [round(own["long_s"] / own["pinned_long_s"], 3) for own in trial.loans],
        "short_prompt": [round(own["short_s"] / own["pinned_short_s"], 3) for own in trial.loans],
        "last_round": trial.loans[-1],
        "moves": trial.served.moves()[-2:],
    }


def _short_prompt_s(trial: Trial) -> float:
    return statistics.median(_prompt_s(trial, SHORT_TOKENS) for _ in range(REPEATS))


def _long_prompt_s(trial: Trial, repeats: int) -> float:
    return statistics.median(_prompt_s(trial, trial.context_tokens) for _ in range(repeats))


def _prompt_s(trial: Trial, tokens: int) -> float:
    return seconds(trial.served, prompt_of(tokens - 64, secrets.token_hex()), 1)  # no cache has it
