"""What the index says of SGLang's pages.

A page's *id* is a digest of all tokens that its content depends on. With EAGLE or MTP, those include the token after
it. A page of a window, or a hybrid's state, has the id of the page that it belongs to. Serials rise with each entry.
"""

import hashlib
from array import array
from typing import Any

from tidegate.adapters.keeping.checksums import WORD_BYTES

ID, SERIAL, PARENT_ID, NEXT_TOKEN, FIRST_TOKEN = range(5)  # a side's entry has only the first two
NO_PARENT = 0


def entry_words(page_tokens: int) -> int:
    return FIRST_TOKEN + page_tokens


def entries_of(tokens: "array[int]", start: int, page_tokens: int, lookahead: int, first_serial: int) -> Any:
    """Return an entry for each page from that token on. `tokens` ends `lookahead` after the last page."""
    import torch

    text, page_bytes = tokens.tobytes(), page_tokens * WORD_BYTES
    first_byte = (start + lookahead) * WORD_BYTES
    digest = hashlib.sha256(text[:first_byte])
    digests = [digest.digest()]
    for offset in range(first_byte, len(text), page_bytes):
        digest.update(text[offset : offset + page_bytes])
        digests.append(digest.digest())
    ids = torch.frombuffer(bytearray().join(digests), dtype=torch.int64).view(len(digests), -1)[:, 0]
    if not start:
        ids[0] = NO_PARENT
    words = torch.frombuffer(tokens[start:], dtype=torch.int64)
    entries = words.new_zeros(len(ids) - 1, entry_words(page_tokens))
    entries[:, ID], entries[:, PARENT_ID] = ids[1:], ids[:-1]
    entries[:, SERIAL] = torch.arange(first_serial, first_serial + len(entries), device="cpu")
    entries[:, FIRST_TOKEN:] = words[: len(words) - lookahead].view(-1, page_tokens)
    if lookahead:
        entries[:, NEXT_TOKEN] = words[page_tokens::page_tokens]
    return entries


class Texts:
    """The tokens of an index's entries."""

    def __init__(self, entries: Any, lookahead: int) -> None:
        self._words = memoryview(entries[:, FIRST_TOKEN:].numpy().tobytes())
        self._page_bytes = (entries.shape[1] - FIRST_TOKEN) * WORD_BYTES
        self._next_tokens = entries[:, NEXT_TOKEN].numpy() if lookahead else None

    def of(self, prefix: list[range]) -> "array[int]":
        """Return the tokens of a prefix, which is given as spans of rows."""
        size = self._page_bytes
        tokens = array("q", b"".join([self._words[span.start * size : span.stop * size] for span in prefix]))
        if self._next_tokens is not None:
            tokens.append(int(self._next_tokens[prefix[-1][-1]]))
        return tokens
