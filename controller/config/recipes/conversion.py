"""From the launches that a recipe holds to a config."""

import os
import re
import shlex
from typing import Any

from pydantic import TypeAdapter

from tidegate.controller.config import units
from tidegate.controller.config.recipes import nodes, variables
from tidegate.controller.config.recipes.findings import Container, Findings
from tidegate.controller.config.recipes.flags import Setting, sort_flags
from tidegate.controller.config.recipes.listening import listen
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.config.recipes.text import Word, known
from tidegate.controller.config.schema import MAX_RANKS, Arguments
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import number_of
from tidegate.workers.spec import Layout

_STOCK_IMAGE = re.compile(r"(docker\.io/)?(vllm/vllm-openai|lmsysorg/sglang)(:(latest|v[\d.]+))?")
_LOGITS_MIB, _CPU_KV_GIB = "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "VLLM_CPU_KVCACHE_SPACE"


def to_config(findings: Findings, for_print: bool) -> dict[str, Any]:
    found = [
        NodeLaunch(launch, sort_flags(launch, findings), variables.settle(launch, findings, for_print))
        for launch in findings.launches
    ]
    ranked = nodes.by_rank(found, findings)
    head, launch, settings = ranked[0], ranked[0].launch, ranked[0].flags.settings
    context_tokens, parallel = _number(head, "max_context_tokens"), _parallel(ranked, findings)
    sizing = _take_sizing_variables(ranked, findings)
    env, placement = nodes.place(ranked, parallel.get("nodes", 1), findings)
    if key := settings.get("env admin key"):
        env["SGLANG_ADMIN_API_KEY"] = key.text
    if (chunk_tokens := _number(head, "prefill.max_chunk_tokens")) is None and "prefill.max_chunk_tokens" in settings:
        findings.note("Tidegate always prefills in chunks, so the chunk is left on auto")
    config = {
        "engine": launch.engine,
        "model": _model(head, findings),
        "python": launch.python and known(launch.python, "the interpreter"),
        "container": launch.container and _container(launch.container, findings),
        "device": _device(settings.get("device"), findings),
        "parallel": parallel,
        "placement": placement,
        "max_context_tokens": context_tokens,
        "listen": listen(head, findings),
        "memory": _stated(kv=_kv(head, context_tokens, sizing.get(_CPU_KV_GIB), findings)),
        "prefill": _stated(max_chunk_tokens=chunk_tokens, max_logits_bytes=sizing.get(_LOGITS_MIB)),
        "engine_args": _arguments(head.flags.engine_args),
        "env": env,
    }
    return _stated(**config)


def _stated(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}


def _number(node: NodeLaunch, meaning: str) -> int | None:
    return own.number(node.launch.engine) if (own := node.flags.settings.get(meaning)) else None


def _model(head: NodeLaunch, findings: Findings) -> str:
    name, launch = head.flags.settings["model"].text, head.launch
    path = os.path.normpath(os.path.join(launch.folder, name))  # noqa: PTH118
    has_moved = launch.folder not in (".", str(findings.folder)) and not name.startswith("/")
    return path if has_moved and (name.startswith(".") or "/" not in name or os.path.isdir(path)) else name  # noqa: PTH112


def _container(container: Container, findings: Findings) -> dict[str, Any]:
    findings.notes += container.notes
    words = [known(word, flag) for flag, value in container.options for word in (flag, value) if word is not None]
    return _stated(image=known(container.image, "the image"), runtime=container.runtime, args=_arguments(words))


def _arguments(words: list[str]) -> list[str] | str:
    """In a list, a word such as `-x y` would be read as two."""
    try:
        return words if TypeAdapter(Arguments).validate_python(words) == words else shlex.join(words)
    except ValueError:
        return shlex.join(words)


def _device(setting: Setting | None, findings: Findings) -> str | None:
    if setting and setting.text not in ("auto", "cpu", "cuda"):
        raise Refusal(f"{setting.flag.place}: Tidegate runs on cuda and cpu, and not on {setting.text}")
    return setting.text if setting else None


def _parallel(ranked: list[NodeLaunch], findings: Findings) -> dict[str, Any]:
    head, sizes = ranked[0], {}
    for key in ("tp", "dcp", "pp", "dp", "nodes"):
        if (own := head.flags.settings.get(f"parallel.{key}")) is not None:
            sizes[key] = own.number(head.launch.engine) or 0
            if not 0 < sizes[key] <= MAX_RANKS:
                raise Refusal(f"{own.flag.place}: {own.flag} must be from 1 to {MAX_RANKS}")
    layout = ENGINES[head.launch.engine].layout(Layout(**sizes), head.flags.engine_args)  # type: ignore[arg-type]
    if "nodes" not in sizes:
        sizes["nodes"] = _unstated_nodes(ranked, layout, findings)
    parallel: dict[str, Any] = {key: size for key, size in sizes.items() if size > 1}
    image = head.launch.container and head.launch.container.image
    tp = layout.attention_tp
    # Without the model, only its own build tells of a fork, or a size that stock engines run for hardly any model.
    if not _STOCK_IMAGE.fullmatch(image or "") and (tp & (tp - 1) or (image and layout.dcp > 1)):
        parallel["check"] = False
        findings.note(
            f"{f'tp {tp}' if tp & (tp - 1) else 'DCP'} may need a fork of the engine, so parallel.check is false; "
            "with a stock engine, take that key out to have the layout checked"
        )
    return parallel


def _unstated_nodes(ranked: list[NodeLaunch], layout: Layout, findings: Findings) -> int:
    settings = ranked[0].flags.settings
    if findings.gpus_per_node:
        if layout.world_size > 1:
            findings.note(
                f"a Spark has one GPU, so parallel.nodes is {layout.world_size}. The recipe's launcher sets the "
                "network's variables, such as NCCL_SOCKET_IFNAME and NCCL_IB_HCA: `serve --hosts` finds them too, "
                "and on a Ray cluster of your own they belong in `env`"
            )
        return min(layout.world_size, MAX_RANKS)
    if len(ranked) > 1:
        return len(ranked)
    if (here := _number(ranked[0], " replicas here")) and layout.dp % here == 0:
        return layout.dp // here
    if findings.ray_nodes > 1 and layout.world_size % findings.ray_nodes == 0:
        findings.note(f"the script starts Ray on {findings.ray_nodes} nodes, which became parallel.nodes")
        return findings.ray_nodes
    if findings.ray_nodes or (" backend" in settings and settings[" backend"].value in ("ray", "")):
        findings.note("the recipe leaves the number of nodes to Ray; set parallel.nodes if it is more than 1")
    return 1


def _take_sizing_variables(ranked: list[NodeLaunch], findings: Findings) -> dict[str, int | None]:
    """In bytes. They leave every node's `env`."""
    sizes = {}
    for node in reversed(ranked):
        for name, advice in ENGINES[node.launch.engine].sizing_env.items():
            if (text := node.env.pop(name, None)) is None:
                continue
            if name not in (_LOGITS_MIB, _CPU_KV_GIB):
                findings.note(f"{name} is dropped: {re.sub('^it ', 'Tidegate ', advice)}")
                continue
            number = Setting(Word(name, node.launch.place), text).number(node.launch.engine) or 0
            sizes[name] = number * (units.MIB if name == _LOGITS_MIB else units.GIB) or None
            findings.converted[name] = "prefill.max_logits_bytes" if name == _LOGITS_MIB else "memory.kv"
    return sizes


def _kv(head: NodeLaunch, context_tokens: int | None, cpu_bytes: int | None, findings: Findings) -> int | str | None:
    tokens = _number(head, "memory.kv tokens")
    if blocks := _number(head, "memory.kv blocks"):
        tokens = blocks * number_of("--block-size", head.flags.engine_args, 0)
        if not tokens:
            findings.note("the number of KV blocks gives no size without --block-size, so memory.kv is left on auto")
    if tokens and tokens < (context_tokens or 0):
        findings.note(f"a KV cache of {tokens:,} tokens cannot hold the context, so memory.kv is left on auto")
        tokens = None
    return f"{tokens} tokens" if tokens else _number(head, "memory.kv bytes") or cpu_bytes
