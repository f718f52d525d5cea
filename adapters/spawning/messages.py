"""What passes between a process and its spare interpreters."""

import pickle
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MOST_DESCRIPTORS = 253  # that Linux passes in one message
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Child:
    """A process that the engine is expected to spawn. A wrong expectation costs time, and nothing else."""

    modules: tuple[str, ...]  # it is known by the first, which has its target function
    env: Mapping[str, str] = field(default_factory=dict)  # what its parent will have set, unless the operator has
    children: tuple["Child", ...] = ()


@dataclass(frozen=True)
class Preparation:
    child: Child
    main_module: str
    argv: Sequence[str]


@dataclass(frozen=True)
class Handover:
    """All that a new interpreter would get from its parent."""

    words: Sequence[str]  # `-c`, the program and its arguments
    descriptors: Sequence[int]  # their numbers in the parent
    env: Mapping[str, str]
    limits: Mapping[int, tuple[int, int]]
    cores: set[int]


def send(link: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(link, [pickle.dumps(message)], descriptors)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(link, _MOST_BYTES, MOST_DESCRIPTORS)
    return pickle.loads(data), descriptors
