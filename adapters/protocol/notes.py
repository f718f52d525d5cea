"""How the gateway learns a stream's token ids from the engine, and hands them back to resume it.

The engine puts notes into the stream as comments, which the gateway takes out. Most notes are of one output: the
characters and the token ids that it added, and as JSON what the next generation could not know. Those notes, one to a
line, are the stream's journal.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

ADAPTER = "resume"  # the built-in one that does this

# Asks for notes. Its value is the size of the journal that comes before the request's own body.
HEADER = "x-tidegate-journal"
PREFIX = b": tidegate "

BEGIN = b"begin"
LAST = b"last"  # all that follows is of the last output, from which no request can go on
FAILED = b"failed"  # all that follows is of an error
VOID = b"void"  # this request cannot be resumed

# The request's tokens so far follow this word. An answer that does not stream has them in this header.
USAGE = b"usage "
USAGE_HEADER = "x-tidegate-usage"

# The scheduler's logprob for an earlier token. The journal's replaces it, so no client may ever see it.
PLACEHOLDER_LOGPROB = -7654.328125

_JSON_OF_NOTE = re.compile(rb" \[.*")
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Output(NamedTuple):
    chars: int
    token_ids: Sequence[int]
    logprobs: Any = None  # of those tokens, in the engine's form
    cache_use: Mapping[str, Any] | None = None  # only in the first output: what the prompt took from the prefix cache


class Usage(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def encode(self) -> bytes:
        return b"%d %d %d" % self

    @classmethod
    def decode(cls, numbers: bytes | str) -> "Usage":
        return cls(*map(int, numbers.split()))


def note_of(output: Output) -> bytes:
    """This runs in the engine's server for each token."""
    chars, token_ids, logprobs, cache_use = output
    numbers = (b"%d" + b" %d" * len(token_ids)) % (chars, *token_ids)
    if logprobs is None and cache_use is None:
        return numbers
    return b"%s %s" % (numbers, _encode_json([logprobs, cache_use]).encode())


def count_tokens(journal: bytes | bytearray) -> int:
    return _JSON_OF_NOTE.sub(b"", journal).count(b" ")


def read_journal(journal: bytes) -> list[Output]:
    """Raises `ValueError` if that is no journal."""
    return [_read_note(line) for line in journal.splitlines()]


def _read_note(note: bytes) -> Output:
    numbers, bracket, rest = note.partition(b"[")
    chars, *token_ids = map(int, numbers.split())
    logprobs, cache_use = json.loads(bracket + rest) if bracket else (None, None)
    return Output(chars, token_ids, logprobs, cache_use)
