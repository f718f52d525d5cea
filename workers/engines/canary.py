"""Ask an engine that has just booted for the logprobs of two fixed prompts. Both engines take the same request."""

import itertools
import math
import re
import secrets
import time
import urllib.error
from dataclasses import dataclass
from typing import Any

from tidegate.adapters.disk.orders import CANARY_SALT
from tidegate.workers.node import network
from tidegate.workers.spec import Address

# A change of either prompt needs a new version of the stored references.
SHORT_PROMPT = "The tide comes in twice a day, because the oceans are pulled by the gravity of the"
REPEATED_IDS = range(200, 500, 7)  # within every vocabulary; a sound model soon knows how they go on
ANSWER_TOKENS = 3  # the first is from a prefill, and the others from decoding
TOP_TOKENS = 20  # the most that vLLM gives by default
SHOWN_CHARS = 300
NOTICE_S = 2  # in which the controller sees that the engine has died

Position = dict[str, float]  # the likeliest tokens, with their logprobs
Answer = tuple[Position, ...]


@dataclass(frozen=True)
class CanaryResult:
    answers: tuple[Answer, ...] = ()  # by prompt; each is empty if the engine gives no logprobs
    has_nan: bool = False
    refusal: str = ""  # why it has not run


class _Refused(Exception):
    pass


class _HasNan(Exception):
    pass


def ask(listen: Address, key: str | None, long_tokens: int, timeout_s: float) -> CanaryResult:
    def complete(prompt: str | list[int], **more: int) -> Any:
        sampling = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True, **more}
        body = {"prompt": prompt, "cache_salt": CANARY_SALT + secrets.token_hex(16), **sampling}
        try:
            return network.post_json(f"http://{listen.reachable()}/v1/completions", body, key or "", timeout_s)
        except urllib.error.HTTPError as error:
            text = error.read().decode(errors="replace")
            if re.search(r"\bnan\b", text, re.IGNORECASE):
                raise _HasNan from None
            raise _Refused(f"status {error.code}: {text[:SHOWN_CHARS]}") from None

    def answer_to(prompt: str | list[int]) -> Answer:
        try:
            positions = complete(prompt, logprobs=TOP_TOKENS)["choices"][0]["logprobs"]["top_logprobs"]
        except _Refused:  # some kinds of speculation give no logprobs, and the engine still checks for NaN
            complete(prompt)
            return ()
        if any(logprob is None or math.isnan(logprob) for position in positions for logprob in position.values()):
            raise _HasNan
        return tuple(positions)

    try:
        return CanaryResult((answer_to(SHORT_PROMPT), answer_to(long_prompt(long_tokens))))
    except _HasNan:
        return CanaryResult(has_nan=True)
    except _Refused as refusal:
        return CanaryResult(refusal=str(refusal))
    except Exception as error:  # such as a dropped connection, or an answer of another form
        time.sleep(NOTICE_S)
        return CanaryResult(refusal=repr(error))


def long_prompt(tokens: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(REPEATED_IDS), tokens))
