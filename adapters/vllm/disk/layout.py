"""How a rank's blocks lie in its KV cache, from the layers' views of it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from tidegate.adapters.disk.copier import Group
from tidegate.adapters.patching.hooks import AdapterError


def blocks_in_views(cache_config: Any, views: Mapping[str, Any]) -> int:
    """Return how many blocks the views span. A kernel may see each block as several rows."""
    counts = set()
    for tensor in cache_config.kv_cache_tensors:
        for view in map(views.__getitem__, tensor.layers):
            counts.add(view.shape[0] * view.stride(0) * view.element_size() / tensor.block_stride)
    blocks = counts.pop()
    if counts or not blocks.is_integer() or blocks < cache_config.num_blocks:
        raise AdapterError("prefix_cache.disk: this model's KV cache is not laid out block by block")
    return int(blocks)


def groups_of(offloading_config: Any, canonical: Any, views: Mapping[str, Any]) -> list[Group]:
    """`canonical` is vLLM's description of the same views as rows of bytes."""
    groups = []
    for group, references in zip(offloading_config.groups, canonical.group_data_refs, strict=True):
        pages = [canonical.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in references]
        groups.append(Group(pages, _number_type([views[name] for name in group.layer_names], pages)))
    return groups


def digest(offloading_config: Any, views: Mapping[str, Any]) -> str:
    """Cover what the engine has chosen for this device, which the launch's fingerprint cannot know."""
    import torch

    device = next(iter(views.values())).device
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    groups = [(group.group_id, group.tokens_per_block, group.layer_names) for group in offloading_config.groups]
    layers = [(name, view.dtype, tuple(view.shape[1:]), view.stride()) for name, view in sorted(views.items())]
    described = (device_name, offloading_config.cache.tokens_per_hash, groups, layers)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:8]


def _number_type(views: Sequence[Any], pages: Sequence[Any]) -> Any:
    """Quantized blocks and recurrent states are opaque bytes. Pages that pack other layers too may hold anything."""
    import torch

    types = {view.dtype for view in views}
    has_only_views = sum(page.nbytes for page in pages) == sum(view.nbytes for view in views)
    is_plain = len(types) == 1 and types <= {torch.float16, torch.bfloat16, torch.float32}
    return types.pop() if is_plain and has_only_views else None
