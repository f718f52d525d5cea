"""One stream of server-sent events, as the client gets it from one generation of the engine after another. Pure.

A generation that resumes a stream plays it back from its start, event for event. What the client already has is
checked and dropped, and the rest gets the ids that the client knows. This holds for every API of the engines.
"""

import itertools
import json
import re
from collections.abc import Sequence

from tidegate.adapters.protocol import notes
from tidegate.workers.gateway.fingerprint import ID, TEXT, Fingerprint

ABORTED = re.compile(rb'_reason":(?<="finish_reason":) ?(?:\{"type": ?)?"(?:abort|error)"')  # `_` is quick to find
_CREATED = re.compile(rb'("created(?:_at)?": ?)([\d.]+)')
_ERRORS = (b'data: {"error"', b"event: error", b"event: response.failed")
_UNCOUNTED = (b":", b"event: ping")  # these come with the time, not with the tokens
_PLACEHOLDER = repr(notes.PLACEHOLDER_LOGPROB).encode()

_BLOCK_END = re.compile(rb"\n\r?\n")  # a block is an event, a comment or a note, with the blank line that ends it

# Nearly all of a stream is plain events, each with the note of its output or with none.
_OUTPUT_NOTE = rb"%s(\d[^\n]*+\n)\n" % re.escape(notes.PREFIX)
_EVENT_START = rb'data: (?!\{"error")|event: (?!error|response\.failed|ping)[^\n]*+\ndata: '
_ERROR_MESSAGE = re.compile(rb'"message": ?("(?:[^"\\]|\\.)*")')
_PLAIN_EVENT = re.compile(rb"(?:%s|)((?:%s)[^\n]*+\n\n)" % (_OUTPUT_NOTE, _EVENT_START))


class Diverged(Exception):
    """The playback is not what the client has got."""


class Stream:
    def __init__(self) -> None:
        self.journal = bytearray()  # up to the last event that the client has got
        self.sent_events = 0
        self.has_text = False
        self.usage: notes.Usage | None = None  # the engine's latest, until someone takes it
        self._is_noted = self._is_void = self._is_journal_dropped = False
        self._noted_bytes = 0
        self._sent = Fingerprint()
        self._created = b""
        self.begin()

    def begin(self) -> None:
        """Prepares for the next generation's answer."""
        self.in_doubt = False  # it has ended in an error
        self._unplayed_events, self._played = self.sent_events, Fingerprint()
        self._client_ids: dict[bytes, bytes] | None = None  # by this generation's, once the playback is over
        self._unfinished = bytearray()
        self._pending_notes = bytearray()  # they join the journal with the next event
        self._withheld: list[bytes] | None = None

    @property
    def resumable(self) -> bool:
        return not self.sent_events or (self._has_notes and not self._is_journal_dropped)

    @property
    def progress(self) -> int:
        """A number that rises with each token. Some APIs send events before the prefill, but those have no note."""
        return self._noted_bytes if self._has_notes else self.sent_events

    @property
    def _has_notes(self) -> bool:
        return self._is_noted and not self._is_void

    def drop_journal(self) -> None:
        """Frees the journal and keeps none from now on, so the stream cannot be resumed."""
        self.journal, self._is_journal_dropped = bytearray(), True

    def feed(self, data: bytes) -> bytes:
        """Returns what the client is to get now. That is whole events only."""
        if self._unfinished or not data.endswith(b"\n\n"):
            data = self._whole_blocks(data)
        # An aborted output has no such note, so only events without one need to be searched.
        if (match := _PLAIN_EVENT.fullmatch(data)) and match[1]:
            return self._take_events([match[2]], match[1])
        parts = _PLAIN_EVENT.split(data)
        between, output_notes, events = parts[0::3], parts[1::3], parts[2::3]
        if events and not any(between) and (all(output_notes) or not ABORTED.search(data)):
            return self._take_events(events, b"".join(filter(None, output_notes)))
        ends = [0, *(match.end() for match in _BLOCK_END.finditer(data))]
        self._unfinished[:0] = data[ends[-1] :]  # a surplus blank line
        return b"".join(self._take_block(data[start:end]) for start, end in itertools.pairwise(ends))

    def finish(self) -> bytes:
        """Returns the rest, once it is known that the stream has not ended with its engine."""
        if self.in_doubt and self._unplayed_events:
            reason = _ERROR_MESSAGE.search(b"".join(self._withheld or ()))
            raise Diverged("the engine has turned it down" + (f": {json.loads(reason[1])}" if reason else ""))
        rest = self._release_withheld() + self._unfinished
        if self._unplayed_events:
            raise Diverged("the engine has ended it before the point where it was cut")
        return rest

    def _whole_blocks(self, data: bytes) -> bytes:
        """Returns the blocks that the data completes, and keeps the rest."""
        searched = max(0, len(self._unfinished) - 2)
        self._unfinished += data
        end = 0
        for ending in (b"\n\n", b"\n\r\n"):
            if (start := self._unfinished.rfind(ending, max(searched, end - 1))) >= 0:
                end = start + len(ending)
        blocks = bytes(self._unfinished[:end])
        del self._unfinished[:end]
        return blocks

    def _take_block(self, block: bytes) -> bytes:
        if block.startswith(notes.PREFIX):
            return self._take_note(block.removeprefix(notes.PREFIX).strip())
        if block.startswith(_ERRORS) or ABORTED.search(block):
            self._withhold(in_doubt=True)
        if self._withheld is None and block.startswith(_UNCOUNTED):
            return block
        return self._take_events([block])

    def _take_note(self, note: bytes) -> bytes:
        if note == notes.BEGIN:
            self._is_noted = True
        elif note in (notes.LAST, notes.FAILED):
            self._withhold(in_doubt=note == notes.FAILED)
        elif note == notes.VOID:  # more may follow what seemed to be the last output
            self._is_void = True
            return self._release_withheld()
        elif note.startswith(notes.USAGE):
            self.usage = notes.Usage.decode(note.removeprefix(notes.USAGE))
        elif self._withheld is None:
            self._pending_notes += note + b"\n"
        return b""

    def _withhold(self, in_doubt: bool) -> None:
        self._withheld = self._withheld or []
        self.in_doubt = self.in_doubt or in_doubt

    def _release_withheld(self) -> bytes:
        blocks, self._withheld = self._withheld or [], None
        return b"".join(block if block.startswith(_UNCOUNTED) else self._take_events([block]) for block in blocks)

    def _take_events(self, events: Sequence[bytes], output_notes: bytes = b"") -> bytes:
        """Takes events that follow each other, with the notes that stood before any of them."""
        if self._withheld is not None:
            self._withheld += events
            return b""
        self._pending_notes += output_notes
        if self._unplayed_events:
            events = self._skip_played(events)
            if not events:
                return b""
        if self._client_ids is not None:
            events = list(map(self._as_client_knows, events))
        passed = b"".join(events)
        if not self.sent_events and (created := _CREATED.search(passed)):
            self._created = created[2]
        if not self.has_text:
            self.has_text = TEXT.search(passed) is not None
        self._sent.add(events, len(passed))
        self.sent_events += len(events)
        self._noted_bytes += len(self._pending_notes)
        if not self._is_journal_dropped:
            self.journal += self._pending_notes
        self._pending_notes.clear()
        return passed

    def _skip_played(self, events: Sequence[bytes]) -> Sequence[bytes]:
        """Checks those that the client already has, and returns the others."""
        played = events[: self._unplayed_events]
        self._played.add(played, sum(map(len, played)))
        self._unplayed_events -= len(played)
        if not self._unplayed_events:
            self._client_ids = self._played.ids_in(self._sent)
            if self._client_ids is None:
                raise Diverged("the engine now makes other text of the same tokens")
        return events[len(played) :]

    def _as_client_knows(self, event: bytes) -> bytes:
        """Gives an event of a later generation the ids and the time of creation that the client has seen."""
        if _PLACEHOLDER in event:
            raise Diverged("the logprobs of its last tokens are lost")
        client_ids = self._client_ids or {}
        event = ID.sub(lambda match: match[0].removesuffix(match[1]) + client_ids.get(match[1], match[1]), event)
        return _CREATED.sub(lambda match: match[1] + (self._created or match[2]), event, count=1)
