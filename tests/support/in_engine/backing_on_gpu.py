"""A cache's memory on the real driver, under a CUDA graph. Prints what it finds as JSON."""

import json

import torch

from tidegate.adapters.resizing.backing import Backing, Segment
from tidegate.adapters.resizing.spans import spans_of

BLOCKS, BLOCK_BYTES, LAYERS = 4096, 48 << 10, 4

torch.zeros(1, device="cuda")
backing = Backing(BLOCKS, "cuda")
with backing.in_place_of_zeros(lambda tensor: [Segment(0, BLOCK_BYTES)]):
    layers = [torch.zeros(BLOCKS, BLOCK_BYTES // 4, dtype=torch.int32, device="cuda") for _ in range(LAYERS)]
backing.keep(spans_of(3000))
for layer in layers:
    layer[:3000] = torch.arange(3000, device="cuda")[:, None]
asked, graph = torch.tensor([7, 299, 2500, 5, 4095], device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    read = torch.stack([layer[asked][:, -1] for layer in layers])


def look():
    graph.replay()
    return {"read": read.unique(dim=0).tolist(), "mapped_mib": backing.size_bytes >> 20}


looks = [look()]
backing.move([2999], [5])
backing.keep(spans_of(300, [2500]))
looks.append(look())
backing.keep(spans_of(BLOCKS))
print(json.dumps([*looks, look()]))
