"""SGLang's hash of a page, which its own code gets from an extension that needs a compiler and OpenSSL's headers."""

import hashlib
import itertools
from array import array
from collections.abc import Callable
from typing import Any


def page_hashes(
    original: Callable[..., Any], key: Any, prior_hash: str | None = None, page_size: int | None = None
) -> Any:
    """Each is the SHA-256 of the one before and of the page's tokens, or pairs of tokens, as its tree has them."""
    if not (page_size and hasattr(key, "raw_token_ids")):
        return original(key, prior_hash, page_size)
    tokens = key.raw_token_ids()
    words = array("I", itertools.chain.from_iterable(itertools.pairwise(tokens)) if key.is_bigram else tokens)
    page_words = page_size * (2 if key.is_bigram else 1)
    hashes, digest = [], bytes.fromhex(prior_hash or "")
    for start in range(0, len(words), page_words):
        digest = hashlib.sha256(digest + words[start : start + page_words].tobytes()).digest()
        hashes.append(digest.hex())
    return hashes
