"""Which replica was sent which beginnings of prompts. It goes by a body's bytes, and keeps only checksums. Pure."""

import collections
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

FIRST_MARK_BYTES = 64
MARK_GROWTH = 1 / 16  # each mark lies so much further on than the last, so a prompt of 1 MiB has 130
KEPT_MARKS = 20_000  # for each replica

# What stands before the prompt, such as an id or `max_tokens`, may differ between the turns of a conversation.
_PROMPT_KEY = re.compile(rb'"(?:messages|prompt|input|input_ids|text)"\s*:')


class Mark(NamedTuple):
    """A beginning of a prompt."""

    size_bytes: int
    checksum: int


def marks_of(body: bytes | bytearray) -> list[Mark]:
    """Return ever longer beginnings of the body's prompt. All prompts have their marks at the same sizes."""
    prompt_key = _PROMPT_KEY.search(body)
    marks = []
    checksum = marked_bytes = 0
    with memoryview(body)[prompt_key.end() if prompt_key else 0 :] as prompt:
        while (size_bytes := marked_bytes + max(FIRST_MARK_BYTES, int(marked_bytes * MARK_GROWTH))) <= len(prompt):
            checksum = zlib.crc32(prompt[marked_bytes:size_bytes], checksum)
            marks.append(Mark(size_bytes, checksum))
            marked_bytes = size_bytes
    return marks


class Prefixes:
    """The marks of one replica. Those that were not used for longest are forgotten first, the long before the short."""

    def __init__(self) -> None:
        self._marks: collections.OrderedDict[Mark, None] = collections.OrderedDict()

    def known_bytes(self, marks: Sequence[Mark]) -> int:
        """Return the size of the longest of these beginnings that the replica was sent."""
        known, unknown = 0, len(marks)
        while known < unknown:
            middle = (known + unknown) // 2
            if marks[middle] in self._marks:
                known = middle + 1
            else:
                unknown = middle
        return marks[known - 1].size_bytes if known else 0

    def add(self, marks: Sequence[Mark]) -> None:
        for mark in reversed(marks):
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while len(self._marks) > KEPT_MARKS:
            self._marks.popitem(last=False)
