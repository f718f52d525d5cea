"""Refuse a layout that the engine cannot run, and say which ones it can."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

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
            yield f"{own.nodes} nodes cannot share tp {own.tp} evenly"

    def legal(base: Layout, key: str, values: Iterable[int]) -> list[int]:
        return [n for n in values if not any(objections(dataclasses.replace(base, **{key: n})))]

    plain, up_to_tp = Layout(tp=layout.tp), range(1, layout.tp + 1)
    found = {
        "tp": legal(plain, "tp", range(1, min(model.heads, MAX_RANKS) + 1)),
        "dcp": legal(plain, "dcp", up_to_tp),
        "nodes": legal(plain, "nodes", up_to_tp),
    }
    problems = [f"parallel: {objection}" for objection in objections(layout, check)]
    if problems and check:
        listed = {key: ", ".join(map(str, values)) for key, values in found.items()}
        summary = f"parallel: on {engine.name}, legal tp: {listed['tp']}"
        if layout.tp in found["tp"]:
            summary += f"; at tp {layout.tp}, legal dcp: {listed['dcp']}; legal nodes: {listed['nodes']}"
        problems.append(f"{summary}. For a fork that runs other layouts, set parallel.check: false")
    return LayoutVerdict(tuple(problems), found)
