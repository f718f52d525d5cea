"""A recipe's layout, with the number of nodes that it only implies."""

import re
from typing import Any

from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.config.values import MAX_RANKS
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES
from tidegate.workers.spec import Layout

_STOCK_IMAGE = re.compile(r"(docker\.io/)?(vllm/vllm-openai|lmsysorg/sglang)(:(latest|v[\d.]+))?")
_USUAL_GPUS_PER_NODE = 8


def parallel_of(ranked: list[NodeLaunch], findings: Findings) -> dict[str, Any]:
    head = ranked[0]
    sizes = {}
    for key in ("tp", "dcp", "pp", "dp", "nodes"):
        if (setting := head.flags.settings.get(f"parallel.{key}")) is not None:
            sizes[key] = setting.number(head.launch.engine) or 0
            if not 0 < sizes[key] <= MAX_RANKS:
                raise Refusal(f"{setting.flag.place}: {setting.flag} must be from 1 to {MAX_RANKS}")
    layout = ENGINES[head.launch.engine].layout(Layout(**sizes), head.flags.engine_args)  # type: ignore[arg-type]
    if "nodes" not in sizes:
        sizes["nodes"] = _unstated_nodes(ranked, layout, findings)
    parallel: dict[str, Any] = {key: size for key, size in sizes.items() if size > 1}
    image = head.launch.container and head.launch.container.image
    tp = layout.attention_tp
    is_unusual_tp = tp.bit_count() > 1  # no power of two
    # Without the model, only its own build tells of a fork, or a size that stock engines run for hardly any model.
    if not _STOCK_IMAGE.fullmatch(image or "") and (is_unusual_tp or (image and layout.dcp > 1)):
        parallel["check"] = False
        findings.note(
            f"{f'tp {tp}' if is_unusual_tp else 'DCP'} may need a fork of the engine, so parallel.check is false; "
            "with a stock engine, take that key out to have the layout checked"
        )
    return parallel


def _unstated_nodes(ranked: list[NodeLaunch], layout: Layout, findings: Findings) -> int:
    if findings.gpus_per_node:
        if layout.world_size > 1:
            findings.note(
                f"a Spark has one GPU, so parallel.nodes is {layout.world_size}. The recipe's launcher sets the "
                "network's variables, such as NCCL_SOCKET_IFNAME and NCCL_IB_HCA: `serve --hosts` finds them too, "
                "and on a Ray cluster of your own they belong in `env`"
            )
        return min(layout.world_size, MAX_RANKS)
    if shares := {node.number(" dp ranks here") or 0 for node in ranked} - {0}:
        if len(shares) == 1 and layout.dp % min(shares) == 0:
            return layout.dp // min(shares)
        findings.note(
            "the recipe gives its nodes unequal numbers of data-parallel groups; set parallel.nodes to share them "
            "evenly"
        )
    if len(ranked) > 1:
        return len(ranked)
    if findings.ray_nodes > 1 and layout.world_size % findings.ray_nodes == 0:
        findings.note(f"the script starts Ray on {findings.ray_nodes} nodes, which became parallel.nodes")
        return findings.ray_nodes
    if findings.ray_nodes or {"ray", ""} & {*ranked[0].values(" backend", " dp backend")}:
        findings.note("the recipe leaves the number of nodes to Ray; set parallel.nodes if it is more than 1")
    elif layout.world_size > _USUAL_GPUS_PER_NODE:
        findings.note(f"the recipe names no second node; set parallel.nodes unless one has {layout.world_size} GPUs")
    return 1
