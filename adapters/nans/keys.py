"""Read a KV cache's keys for NaN, where the attention kernel would hide it.

FlashAttention 3 splits a long context, and leaves out a part whose keys give NaN. The answer is then wrong but finite.
To read all keys in each step would cost half of what attention does. So a request's keys are read whole before its
first token. Each later step reads the new keys whole, and slivers of the others, other ones each time. A find puts
NaN into the request's logits, and from there on it is a fault like any other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

SLIVER = 16  # numbers of one key, about the least that a GPU fetches
SPARSEST_TOKENS = 16  # each step reads a sliver from every run of so many tokens, so from every block
FREE_SLIVERS = 2048  # in a layer; so many take no longer than the launch itself
LAYERS_PER_LOAD, SLIVERS_PER_LOAD = 32, 8
PROGRAMS = 1024  # they keep a GPU busy, however few the requests
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Layout(NamedTuple):
    """How a request's table leads to its keys."""

    entry_tokens: int  # that one entry of the table stands for
    window_tokens: int = 0  # where only the last so many are kept
    shards: int = 1  # the ranks over which DCP spreads the tokens


class Batch(NamedTuple):
    """A step's requests. The tensors are on the device."""

    table: Any
    table_rows: Any  # by request, or None where the table has them in order
    lengths: Any  # by request
    draft_tokens: int  # so many at a request's end may be padding
    new_tokens: int  # so many before those may have been written since the last step
    total_tokens: int  # of all requests, roughly
    starting: Sequence[int]  # the requests whose prompt ends in this step


class KeyScan:
    def __init__(self, layers: Sequence[Any], layout: Layout, entry_map: Any = None) -> None:
        """Each layer's keys are [block, token, head, number], and all have the same shape, strides and type.

        `entry_map` leads from the table's entries to those of these layers, where they have a pool of their own.
        """
        first = layers[0]
        integer = _INTEGERS[first.element_size()]
        self._keys, self._layout, self._entry_map, self._steps = first.view(integer), layout, entry_map, 0
        offsets = [(keys.data_ptr() - first.data_ptr()) // first.element_size() for keys in layers]
        self._offsets = torch.tensor(offsets, dtype=torch.int64, device=first.device)
        largest = torch.tensor(torch.finfo(first.dtype).max, device="cpu").to(first.dtype)
        self._largest_bits, self._magnitude_mask = int(largest.view(integer)), torch.iinfo(integer).max
        self._head_slivers = triton.cdiv(first.shape[3], SLIVER)
        self._token_slivers = first.shape[2] * self._head_slivers

    def mark(self, batch: Batch, marks: Any, mark_rows: Any) -> None:
        """Put NaN into the row of `marks` that `mark_rows` has for each request with a key that is not finite."""
        self._steps += 1
        apart_tokens = min(SPARSEST_TOKENS, max(1, batch.total_tokens // FREE_SLIVERS))
        rounds, token = divmod(self._steps, apart_tokens)
        first_sliver = token * self._token_slivers + rounds % self._token_slivers
        self._read(batch, range(len(batch.lengths)), first_sliver, apart_tokens * self._token_slivers, marks, mark_rows)
        for request in batch.starting:
            self._read(batch, range(request, request + 1), 0, 1, marks, mark_rows)

    def _read(self, batch: Batch, requests: range, first_sliver: int, every: int, marks: Any, mark_rows: Any) -> None:
        keys, layers = self._keys, len(self._offsets)
        _scan[len(requests), triton.cdiv(layers, LAYERS_PER_LOAD), triton.cdiv(PROGRAMS, len(requests))](
            *(keys, self._offsets, batch.table, batch.table_rows, self._entry_map, batch.lengths, marks, mark_rows),
            *(batch.table.stride(0), marks.stride(0), batch.draft_tokens, batch.new_tokens),
            *(requests.start, first_sliver, every),
            *(layers, keys.shape[1], keys.shape[3], *keys.stride()[:3], *self._layout),
            *(self._head_slivers, self._token_slivers, self._magnitude_mask, self._largest_bits),
            *(SLIVER, LAYERS_PER_LOAD, SLIVERS_PER_LOAD),
        )


def scans_of(layers: Sequence[Any], layout: Layout, entry_map: Any = None) -> list[KeyScan]:
    """Return a scan for each kind of keys among these layers."""
    kinds: dict[object, list[Any]] = {}
    for keys in layers:
        kinds.setdefault((keys.shape, keys.stride(), keys.dtype), []).append(keys)
    return [KeyScan(alike, layout, entry_map) for alike in kinds.values()]


_VARYING = ["table_stride", "mark_stride", "draft_tokens", "new_tokens", "first_request", "first_sliver", "every"]


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["table_rows", "lengths", "marks", "mark_rows"])
def _scan(
    keys: tl.tensor,
    layer_offsets: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    entry_map: tl.tensor,
    lengths: tl.tensor,
    marks: tl.tensor,
    mark_rows: tl.tensor,
    table_stride: int,
    mark_stride: int,
    draft_tokens: int,
    new_tokens: int,
    first_request: int,
    first_sliver: int,
    every: int,
    layers: tl.constexpr,
    block_tokens: tl.constexpr,
    head_size: tl.constexpr,
    block_stride: tl.constexpr,
    token_stride: tl.constexpr,
    head_stride: tl.constexpr,
    entry_tokens: tl.constexpr,
    window_tokens: tl.constexpr,
    shards: tl.constexpr,
    head_slivers: tl.constexpr,
    token_slivers: tl.constexpr,
    magnitude_mask: tl.constexpr,
    largest_bits: tl.constexpr,
    sliver_size: tl.constexpr,
    layers_per_load: tl.constexpr,
    slivers_per_load: tl.constexpr,
) -> None:
    """Read every so many slivers of one request's keys in some layers, and all of the new ones.

    The programs of the last axis share that work.
    """
    request = first_request + tl.program_id(0)
    table_row = request
    if table_rows is not None:
        table_row = tl.load(table_rows + request)
    entries = table + table_row.to(tl.int64) * table_stride
    layer = tl.program_id(1) * layers_per_load + tl.arange(0, layers_per_load)
    offsets = tl.multiple_of(tl.load(layer_offsets + layer, mask=layer < layers, other=0), 8)

    length = tl.load(lengths + request).to(tl.int32)
    end_token = tl.maximum(length - draft_tokens, 0)
    if shards > 1:  # only the entries that every rank has filled
        end_token = end_token // (shards * entry_tokens) * entry_tokens
    start_token = 0
    if window_tokens > 0:
        start_token = tl.maximum(length - window_tokens, 0)
    start = start_token * token_slivers + first_sliver
    new_start = tl.maximum(end_token - new_tokens, start_token) * token_slivers
    sampled = tl.maximum(tl.cdiv(new_start - start, every), 0)
    count = sampled + end_token * token_slivers - new_start

    worst = tl.zeros((layers_per_load, slivers_per_load, sliver_size), tl.int32)
    for loaded in range(tl.program_id(2) * slivers_per_load, count, tl.num_programs(2) * slivers_per_load):
        turns = loaded + tl.arange(0, slivers_per_load)
        slivers = tl.where(turns < sampled, start + turns * every, new_start + turns - sampled)
        tokens, in_token = slivers // token_slivers, slivers % token_slivers
        entry = tl.load(entries + tokens // entry_tokens, mask=turns < count, other=0).to(tl.int64)
        if entry_map is not None:
            entry = tl.load(entry_map + entry).to(tl.int64)
        slots = entry * entry_tokens + tokens % entry_tokens
        heads = slots // block_tokens * block_stride + slots % block_tokens * token_stride
        heads += (in_token // head_slivers).to(tl.int64) * head_stride
        numbers = (in_token % head_slivers * sliver_size)[:, None] + tl.arange(0, sliver_size)[None, :]
        is_read = (entry > 0)[:, None] & (numbers < head_size)  # entry 0 takes the writes of padding
        places = offsets[:, None, None] + (heads[:, None] + numbers)[None, :, :]
        bits = tl.load(keys + places, mask=(layer < layers)[:, None, None] & is_read[None, :, :], other=0)
        worst = tl.maximum(worst, bits.to(tl.int32) & magnitude_mask)
    if tl.max(worst) > largest_bits:
        tl.store(marks + tl.load(mark_rows + request).to(tl.int64) * mark_stride, float("nan"))
