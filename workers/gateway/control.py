"""The lines by which the agent directs its gateway, and the gateway answers."""

import dataclasses
import json
from typing import Any, TypeVar

from tidegate.adapters.protocol.wire import restore

Record = TypeVar("Record")


def encode(record: Any) -> bytes:
    return json.dumps(dataclasses.asdict(record)).encode() + b"\n"


def decode(kind: type[Record], line: bytes) -> Record:
    return restore(kind, json.loads(line))
