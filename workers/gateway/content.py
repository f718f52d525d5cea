"""What a request asks the engine to compute, which stays the same when its client sends it anew. Pure."""

import contextlib
import hashlib
import json

# Parsing takes many times a body's size, and the gateway serves nothing meanwhile.
MAX_PARSED_BYTES = 8 << 20
MAX_PARSED_COMMAS = 200_000

# These say who asks and how the answer is to come. Clients change them between tries.
_ENVELOPE = frozenset(
    {"stream", "stream_options", "request_id", "rid", "user", "metadata", "safety_identifier", "prompt_cache_key"}
)


def digest(path: str, body: bytes | bytearray) -> bytes:
    """The order and spelling of JSON do not count. Any other body, and a very large one, counts by its bytes."""
    if len(body) <= MAX_PARSED_BYTES and body.count(b",") <= MAX_PARSED_COMMAS:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            fields = {name: value for name, value in json.loads(body).items() if name not in _ENVELOPE}
            body = json.dumps(fields, sort_keys=True).encode()
    hashed = hashlib.sha256(f"{path}\n".encode(errors="surrogateescape"))
    hashed.update(body)
    return hashed.digest()
