"""How the gateway learns a stream's token ids from the engine, and hands them back to resume it.

The engine puts notes into the stream as comments, which the gateway takes out. Most notes are of one output: the
characters and the token ids that it added. Those notes, one to a line, are the stream's journal.
"""

from collections.abc import Sequence
from typing import NamedTuple

ADAPTER = "resume"  # the built-in one that does this

# Asks for notes. Its value is the size of the journal that comes before the request's own body.
HEADER = "x-tidegate-journal"
PREFIX = b": tidegate "

BEGIN = b"begin"
LAST = b"last"  # all that follows is of the last output, from which no request can go on
FAILED = b"failed"  # all that follows is of an error
VOID = b"void"  # this request cannot be resumed

# For the tokens that are played back, whose real logprobs the client already has.
PLACEHOLDER_LOGPROB = -7654.328125


class Output(NamedTuple):
    chars: int
    token_ids: Sequence[int]


def note_of(output: Output) -> bytes:
    return " ".join(map(str, (output.chars, *output.token_ids))).encode()


def read_journal(journal: bytes) -> list[Output]:
    return [Output(chars, ids) for chars, *ids in (map(int, line.split()) for line in journal.splitlines())]
