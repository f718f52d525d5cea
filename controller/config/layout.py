"""Refuse a layout that the engine cannot run, and say which ones it can."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tidegate.controller.config.schema import MAX_RANKS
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
    """Without `check`, the engine is trusted to run any layout that Tidegate can launch."""

    def objections(own: Layout, checked: bool = True) -> Iterator[str]:
        yield from engine.objections(model, own, options) if checked else ()
        if own.world_size % own.nodes:
            shared = f"tp {own.tp}" if own.world_size == own.tp else f"{own.world_size} ranks"
            yield f"{own.nodes} nodes cannot share {shared} evenly"
        if own.world_size > MAX_RANKS:
            yield f"{own.world_size:,} ranks are more than the limit of {MAX_RANKS:,}"

    def legal(base: Layout, key: str, values: Iterable[Any]) -> list[int]:
        return [n for n in values if not any(objections(dataclasses.replace(base, **{key: n})))]

    plain, up_to_tp = dataclasses.replace(layout, dcp=1, nodes=1), range(1, layout.tp + 1)
    found = {
        "tp": legal(plain, "tp", range(1, min(model.heads, MAX_RANKS) + 1)),
        "dcp": legal(plain, "dcp", up_to_tp),
        "nodes": legal(plain, "nodes", range(1, min(layout.world_size, MAX_RANKS) + 1)),
    }
    problems = [f"parallel: {objection}" for objection in objections(layout, check)]
    if problems and check:
        listed = {key: ", ".join(map(str, values)) for key, values in found.items()}
        summary = f"parallel: on {engine.name}, legal tp: {listed['tp']}"
        if layout.tp in found["tp"]:
            summary += f"; at tp {layout.tp}, legal dcp: {listed['dcp']}; legal nodes: {listed['nodes']}"
        problems.append(f"{summary}. For a fork that runs other layouts, set parallel.check: false")
    return LayoutVerdict(tuple(problems), found)
