"""What a playback must have in common with the events that a client has got: their text, and their ids. Pure."""

import itertools
import re
import zlib
from collections.abc import Sequence

BATCH_BYTES = 8 << 10  # events are read this many bytes at a time, which costs less than one by one

_TEXT_KEYS = b"text content reasoning reasoning_content thinking arguments partial_json delta name".split()
_ID_KEYS = b"id item_id call_id response_id".split()


def _after_one_of(keys: list[bytes]) -> bytes:
    return b"(?:%s)" % b"|".join(b'(?<="%s":)' % key for key in keys)


# A quote inside a JSON string is escaped, so these match only real keys. Each begins at the end of its key and looks
# back, since a search is fast only if it begins with a literal.
TEXT = re.compile(rb':(?="| ")%s ?"((?:[^"\\\n]++|\\.)++)"' % _after_one_of(_TEXT_KEYS))
ID = re.compile(rb'id":%s ?"([^"\\\n]++)(?=")' % _after_one_of(_ID_KEYS))


class Fingerprint:
    """It is the same however the events are grouped when they are added."""

    def __init__(self) -> None:
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._checksum = 0
        self._ids: dict[bytes, None] = {}  # in the order that they came in

    def add(self, events: Sequence[bytes], size_bytes: int) -> None:
        self._unread += events
        self._unread_bytes += size_bytes
        if self._unread_bytes >= BATCH_BYTES:
            self._read()

    def ids_in(self, original: "Fingerprint") -> dict[bytes, bytes] | None:
        """Maps each id to the one in its place in the original. Returns None if the events are not the same."""
        self._read()
        original._read()
        if self._checksum != original._checksum or len(self._ids) != len(original._ids):
            return None
        return dict(zip(self._ids, original._ids, strict=True))

    def _read(self) -> None:
        if not self._unread:
            return
        # Most events begin like the first, and that part has nothing new.
        first, *others = self._unread
        events = b"".join([first, *map(bytes.removeprefix, others, itertools.repeat(_before_text(first)))])
        self._checksum = zlib.crc32(b"\0".join([*TEXT.findall(events), b""]), self._checksum)
        self._ids |= dict.fromkeys(ID.findall(events))
        self._unread, self._unread_bytes = [], 0


def _before_text(event: bytes) -> bytes:
    """Returns all that stands before the key of the event's first text."""
    text = TEXT.search(event)
    if text is None:
        return b""
    return event[: event.rindex(b'"', 0, text.start() - 1)]
