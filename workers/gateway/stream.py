"""One stream of server-sent events, as the client gets it from one generation of the engine after another. Pure.

A generation that resumes a stream plays it back from its start, event for event. What the client already has is
checked and dropped, and the rest gets the ids that the client knows. This holds for every API of the engines.
"""

import re
import zlib

from tidegate.adapters.protocol import notes

# A quote inside a JSON string is escaped, so these match only real keys.
_TEXT = re.compile(
    rb'"(?:text|content|reasoning|reasoning_content|thinking|arguments|partial_json|delta|name)": ?'
    rb'"((?:[^"\\]++|\\.)++)"'
)
_ID = re.compile(rb'("(?:id|item_id|call_id|response_id)": ?")([^"\\]+)(?=")')
_CREATED = re.compile(rb'("created(?:_at)?": ?)([\d.]+)')
ABORTED = re.compile(rb'"finish_reason": ?(?:\{"type": ?)?"(?:abort|error)"')
_ERRORS = (b'data: {"error"', b"event: error", b"event: response.failed")
_UNCOUNTED = (b":", b"event: ping")  # these come with the time, not with the tokens
_EVENT_END = re.compile(rb"\n\r?\n")
_PLACEHOLDER = repr(notes.PLACEHOLDER_LOGPROB).encode()


class Diverged(Exception):
    """The playback is not what the client has got."""


class Stream:
    def __init__(self) -> None:
        self.journal = bytearray()  # up to the last event that the client has got
        self.sent_events = 0
        self.has_text = False
        self._noted = self._void = False
        self._digest = 0
        self._ids: dict[bytes, None] = {}  # in the order that they came in
        self._created = b""
        self.begin()

    def begin(self) -> None:
        """For each generation."""
        self.in_doubt = False  # it has ended in an error
        self._unplayed, self._played_digest = self.sent_events, 0
        self._played_ids: dict[bytes, None] = {}
        self._new_names: dict[bytes, bytes] | None = None  # once the playback is over
        self._partial, self._notes = bytearray(), bytearray()
        self._withheld: list[bytes] | None = None

    @property
    def resumable(self) -> bool:
        return not self.sent_events or (self._noted and not self._void)

    def feed(self, data: bytes) -> bytes:
        """Returns what the client is to get now. That is whole events only."""
        partial, start, passed = self._partial, 0, list[bytes]()
        searched = max(0, len(partial) - 2)
        partial += data
        for end in [found.end() for found in _EVENT_END.finditer(partial, searched)]:
            event, start = bytes(partial[start:end]), end
            if event.startswith(notes.PREFIX):
                passed += self._take_note(event[len(notes.PREFIX) :].strip())
                continue
            if event.startswith(_ERRORS) or ABORTED.search(event):
                self._withhold(in_doubt=True)
            if self._withheld is None:
                passed.append(self._pass(event))
            else:
                self._withheld.append(event)
        del partial[:start]
        return b"".join(passed)

    def finish(self) -> bytes:
        """The rest, once it is known that the stream has not ended with its engine."""
        if self.in_doubt and self._unplayed:
            raise Diverged("the engine has turned it down")
        rest = b"".join(map(self._pass, self._withheld or ())) + self._partial
        if self._unplayed:
            raise Diverged("the engine has ended it before the point where it was cut")
        return rest

    def _take_note(self, note: bytes) -> list[bytes]:
        if note == notes.BEGIN:
            self._noted = True
        elif note in (notes.LAST, notes.FAILED):
            self._withhold(in_doubt=note == notes.FAILED)
        elif note == notes.VOID:  # more may follow what seemed to be the last output
            withheld, self._withheld, self._void = self._withheld, None, True
            return [self._pass(event) for event in withheld or ()]
        elif self._withheld is None:
            self._notes += note + b"\n"
        return []

    def _withhold(self, in_doubt: bool) -> None:
        self._withheld, self.in_doubt = self._withheld or [], self.in_doubt or in_doubt

    def _pass(self, event: bytes) -> bytes:
        if event.startswith(_UNCOUNTED):
            return event
        if self._unplayed:
            self._check(event)
            return b""
        if (names := self._new_names) is not None:
            if _PLACEHOLDER in event:
                raise Diverged("the logprobs of its last tokens are lost")
            event = _ID.sub(lambda found: found[1] + names.get(found[2], found[2]), event)
            event = _CREATED.sub(lambda found: found[1] + (self._created or found[2]), event, count=1)
        elif not self.sent_events and (created := _CREATED.search(event)):
            self._created = created[2]
        text = b"\0".join(_TEXT.findall(event))
        self._digest, self.has_text = zlib.crc32(text + b"\n", self._digest), self.has_text or bool(text)
        for _, name in _ID.findall(event):
            self._ids[name] = None
        self.journal += self._notes
        self._notes.clear()
        self.sent_events += 1
        return event

    def _check(self, event: bytes) -> None:
        self._played_digest = zlib.crc32(b"\0".join(_TEXT.findall(event)) + b"\n", self._played_digest)
        self._played_ids |= dict.fromkeys(name for _, name in _ID.findall(event))
        self._unplayed -= 1
        if not self._unplayed:
            if (self._played_digest, len(self._played_ids)) != (self._digest, len(self._ids)):
                raise Diverged("the engine now makes other text of the same tokens")
            self._new_names = dict(zip(self._played_ids, self._ids, strict=True))
