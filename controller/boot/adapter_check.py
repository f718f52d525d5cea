"""Decide whether all ranks run the same code."""

import dataclasses
import hashlib
from collections.abc import Collection, Mapping

from tidegate.adapters.protocol.messages import AppliedAdapter, Hello
from tidegate.controller.errors import Refusal


def stack_digest(hello: Hello) -> str:
    return hashlib.sha256("".join(sorted(map(_describe, hello.adapters))).encode()).hexdigest()[:12]


def adapter_names(hello: Hello) -> list[str]:
    return sorted({adapter.name for adapter in hello.adapters})


def without(hello: Hello, names: Collection[str]) -> Hello:
    kept = tuple(adapter for adapter in hello.adapters if adapter.name not in names)
    return dataclasses.replace(hello, adapters=kept)


def require_alike(hellos: Mapping[int, Hello], engine: str) -> None:
    first, *others = (hellos[rank] for rank in sorted(hellos))
    problems = []
    for other in others:
        theirs, ours = (f"rank {hello.rank} ({engine} {hello.engine_version})" for hello in (other, first))
        if other.engine_version != first.engine_version:
            problems.append(f"{theirs} runs another engine version than {ours}")
        for lacking, having, missing in (
            (theirs, ours, set(first.adapters) - set(other.adapters)),
            (ours, theirs, set(other.adapters) - set(first.adapters)),
        ):
            problems += sorted(f"{lacking} lacks {_describe(adapter)}, which {having} applied" for adapter in missing)
    if problems:
        raise Refusal(*problems)


def _describe(adapter: AppliedAdapter) -> str:
    return f"adapter {adapter.name} ({adapter.digest}) on {adapter.target}"
