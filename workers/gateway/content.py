"""What a request asks the engine to compute, which stays the same when its client sends it anew. Pure."""

import contextlib
import hashlib
import json

# Parsing takes time and memory for each value. After a death all bodies are parsed, and nothing is served meanwhile.
MAX_PARSED_BYTES = 8 << 20
FEW_VALUES, BYTES_PER_VALUE = 500, 20

# These say who asks and how the answer is to come. Clients change them between tries.
_ENVELOPE = frozenset(
    {"stream", "stream_options", "request_id", "rid", "user", "metadata", "safety_identifier", "prompt_cache_key"}
)


def digest(path: str, body: bytes | bytearray) -> bytes:
    """The order and spelling of JSON do not count. A body that is no JSON, or costly to parse, counts by its bytes."""
    if len(body) <= MAX_PARSED_BYTES and body.count(b",") <= FEW_VALUES + len(body) // BYTES_PER_VALUE:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            fields = {name: value for name, value in json.loads(body).items() if name not in _ENVELOPE}
            body = json.dumps(fields, sort_keys=True).encode()
    hashed = hashlib.sha256(f"{path}\n".encode(errors="surrogateescape"))
    hashed.update(body)
    return hashed.digest()
