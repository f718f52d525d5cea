"""The sizes that a recipe states: of the KV cache, and of an indexer's logits."""

import contextlib

from tidegate.controller.config import units
from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.flags import Setting, way_back
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.config.recipes.text import Word
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import number_of

_KEYS = {
    "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": ("prefill.max_logits_bytes", units.MIB),
    "VLLM_CPU_KVCACHE_SPACE": ("memory.kv", units.GIB),
}


def take_variables(ranked: list[NodeLaunch], findings: Findings) -> dict[str, int]:
    """Take the sizing variables out of every node's `env`, and return their sizes in bytes, by key."""
    sizes = {}
    for node in reversed(ranked):
        for name in ENGINES[node.launch.engine].sizing_env:
            if (text := node.env.pop(name, None)) is None:
                continue
            if name not in _KEYS:
                findings.note(f"{name} is dropped: Tidegate sizes the KV cache; {way_back(f'{name}={text}', 'env')}")
                continue
            key, unit_bytes = _KEYS[name]
            sizes[key] = (Setting(Word(name, node.launch.place), text or "0").number("vllm") or 0) * unit_bytes
            findings.converted[name] = key
    return sizes


def fraction_of(head: NodeLaunch, has_kv_size: bool, findings: Findings) -> float | None:
    if (setting := head.flags.settings.get("memory.fraction")) is None:
        return None
    if has_kv_size and head.launch.engine == "vllm":
        findings.remark(f"{setting.flag} is dropped: beside a stated size, it does not size vLLM's cache either")
        del findings.converted[setting.flag]
        return None
    with contextlib.suppress(ValueError):
        fraction = float(setting.text)
        if 0 < fraction <= 1:
            return fraction
    raise Refusal(f"{setting.flag.place}: {setting.flag}: {setting.text!r} is not a number above 0 and up to 1")


def kv_of(head: NodeLaunch, findings: Findings) -> int | str | None:
    tokens = head.number("memory.kv tokens")
    if blocks := head.number("memory.kv blocks"):
        tokens = blocks * number_of("--block-size", head.flags.engine_args, 0)
        flag = head.flags.settings["memory.kv blocks"].flag
        loss = "is lost in guard mode" if tokens else "gives no size without --block-size, so memory.kv is on auto"
        findings.note(f"{flag} {loss}; {way_back(f'{flag} {blocks}')}")
    if tokens and tokens < (head.number("max_context_tokens") or 0):
        findings.note(f"a KV cache of {tokens:,} tokens is too small for the context, so memory.kv is left on auto")
        tokens = None
    return f"{tokens} tokens" if tokens else head.number("memory.kv bytes")
