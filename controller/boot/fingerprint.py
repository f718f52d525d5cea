"""Name all that a profile depends on, so that a later launch takes it only if it is the same in every part. Pure."""

import hashlib
from collections.abc import Mapping, Sequence

from tidegate.adapters.protocol.messages import Hello, Loaded
from tidegate.controller.boot.adapter_check import stack_digest
from tidegate.controller.boot.settings import BootSettings
from tidegate.workers.spec import VARIABLES_PART, LaunchSpec


def fingerprint(settings: BootSettings, specs: Sequence[LaunchSpec], hello: Hello, loaded: Mapping[int, Loaded]) -> str:
    """Return nothing if the build or the weights cannot be known.

    A worker's variables differ from one `serve` to the next, so only those of the config count, and the allocator's.
    """
    origins = [spec.origin for spec in specs]
    if any(origin is None or origin.doubts for origin in origins):
        return ""
    nodes = [sorted(part for part in origin.parts.items() if part[0] != VARIABLES_PART) for origin in origins if origin]
    ranks = sorted({(asked.device, asked.chunk_tokens) for asked in loaded.values()})
    sizes = (specs[0].max_requests, settings.stated_logits and settings.stated_logits.size_bytes)
    launch = (settings.fingerprint(hello.engine_version), stack_digest(hello), sorted(nodes), ranks, sizes)
    return hashlib.sha256(repr(launch).encode()).hexdigest()[:16]
