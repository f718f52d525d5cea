"""Refuse a layout that the engine cannot run, and say which ones it can."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tidegate.controller.config.values import MAX_RANKS
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.base import Engine
from tidegate.workers.engines.flags import Options
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.spec import Layout


@dataclass(frozen=True)
class LayoutVerdict:
    problems: tuple[str, ...]
    legal: dict[str, list[int]]  # for dcp and nodes: at the asked tp

    def require_legal(self) -> None:
        if self.problems:
            raise Refusal(*self.problems)


def judge_layout(
    engine: Engine, model: ModelShape, layout: Layout, options: Options, check: bool = True
) -> LayoutVerdict:
    """Check a layout and list the legal ones. Without `check`, any that Tidegate can launch will do."""

    def objections(candidate: Layout, checked: bool = True) -> Iterator[str]:
        if checked:
            yield from engine.objections(model, candidate, options)
        if candidate.world_size % candidate.nodes:
            shared = f"tp {candidate.tp}" if candidate.world_size == candidate.tp else f"{candidate.world_size} ranks"
            yield f"{candidate.nodes} nodes cannot share {shared} evenly"
        if candidate.world_size > MAX_RANKS:
            yield f"{candidate.world_size:,} ranks are more than the limit of {MAX_RANKS:,}"

    def legal(base: Layout, key: str, values: Iterable[Any]) -> list[int]:
        return [size for size in values if not any(objections(dataclasses.replace(base, **{key: size})))]

    plain = dataclasses.replace(layout, dcp=1, nodes=1)
    legal_sizes = {
        "tp": legal(plain, "tp", range(1, min(model.heads, MAX_RANKS) + 1)),
        "dcp": legal(plain, "dcp", range(1, layout.tp + 1)),
        "nodes": legal(plain, "nodes", range(1, min(layout.world_size, MAX_RANKS) + 1)),
    }
    problems = [f"parallel: {objection}" for objection in objections(layout, check)]
    if problems and check:
        listed = {key: ", ".join(map(str, values)) for key, values in legal_sizes.items()}
        summary = f"parallel: on {engine.name}, legal tp: {listed['tp']}"
        if layout.tp in legal_sizes["tp"]:
            summary += f"; at tp {layout.tp}, legal dcp: {listed['dcp']}; legal nodes: {listed['nodes']}"
        problems.append(f"{summary}. For a fork that runs other layouts, set parallel.check: false")
    return LayoutVerdict(tuple(problems), legal_sizes)
