"""The outputs of one stream: those of earlier generations, and the notes of this one."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tidegate.adapters.protocol import notes
from tidegate.adapters.protocol.notes import Output, Usage

OUTPUT_KEY = "tidegate_output_ids"  # among a request's sampling parameters, on its way to the scheduler
PLAYED_AT_ONCE = 64  # outputs; then the server's other requests get a turn
_BETWEEN_NOTES = b"\n\n" + notes.PREFIX


class Journal:
    """Of one HTTP request."""

    def __init__(self, earlier: list[Output]) -> None:
        self.earlier = earlier
        self._unsent = [notes.BEGIN]
        self._usages: dict[str, Usage] = {}  # by the engine's id, of which a request with several prompts has several
        self._has_new_usage = False
        self._claimed = self._void = False

    @property
    def earlier_ids(self) -> list[int]:
        return [token for output in self.earlier for token in output.token_ids]

    @property
    def cache_use(self) -> Mapping[str, Any]:
        """What the prompt took from the prefix cache in the generation that began the stream."""
        return (self.earlier[0].cache_use if self.earlier else None) or {}

    @property
    def usage(self) -> Usage:
        return Usage(*map(sum, zip(*self._usages.values(), strict=True)))

    @property
    def has_output(self) -> bool:
        return bool(self._usages)

    def count(self, name: str, usage: Usage) -> None:
        self._usages[name], self._has_new_usage = usage, True

    def claim(self, resumable: bool) -> bool:
        """Only a request that generates one sequence, once, has a journal."""
        if self._claimed or not resumable:
            self.note(notes.VOID)
            self._void = True
        self._claimed = True
        return not self._void

    def note(self, note: bytes) -> None:
        if not self._void:
            self._unsent.append(note)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.note(notes.FAILED)
            raise

    def take_comments(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        if self._has_new_usage:
            unsent.append(notes.USAGE + self.usage.encode())
            self._has_new_usage = False
        return notes.PREFIX + _BETWEEN_NOTES.join(unsent) + b"\n\n" if unsent else b""


def check_vocabulary(token_ids: Sequence[int], vocab_size: int) -> None:
    """An id outside the vocabulary would end the rank that looks it up."""
    if not all(0 <= token < vocab_size for token in token_ids):
        raise ValueError("its earlier output has a token that is not in the model's vocabulary")


CURRENT: ContextVar[Journal | None] = ContextVar("tidegate-journal", default=None)
