"""CUDA graphs for CPU tensors, behind `torch.cuda`'s own names.

A capture runs host code and no kernel: what it allocates holds rubbish. A replay runs the kernels and no host code.
A capture that meets a synchronisation leaves behind what PyTorch 2.11 does: a pool that is still held and routed to,
and a generator that refuses to draw.
"""

import contextlib
import itertools
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

TOTAL_BYTES, WORKSPACE_BYTES, SEGMENT_BYTES = 80 << 30, 32 << 20, 2 << 20
CPU = torch.device("cpu")
MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)

numbers = itertools.count(1)
pools, workspaces = {}, {}  # by handle; and by stream, the pool that its cuBLAS workspace is in
gpu = types.SimpleNamespace(capturing=None, generator_stuck=False, stream=None)


class Stream:
    device = CPU

    def __init__(self, priority=0):
        self.cuda_stream = next(numbers)

    def wait_stream(self, other):
        assert gpu.capturing is None


class Pool:
    def __init__(self):
        self.stream, self.users, self.routed, self.peak_bytes = gpu.stream.cuda_stream, 0, False, 0
        self.graphs = weakref.WeakSet()


class Graph:
    def __init__(self, keep_graph=False):
        self.keep_graph = keep_graph

    def capture_begin(self, pool, capture_error_mode):
        assert gpu.capturing is None and gpu.stream is not DEFAULT_STREAM
        assert pool not in pools or pools[pool].users, "a pool cannot be used after its last graph has gone"
        self.pool = pools.setdefault(pool, Pool())
        self.pool.users, self.pool.routed = self.pool.users + 1, True
        self.pool.graphs.add(self)
        self.kernels, self.size_bytes, self.spoilt, self.ended = [], 0, False, False
        gpu.capturing, gpu.generator_stuck = self, True

    def capture_end(self):
        gpu.capturing = None
        self.pool.peak_bytes = max(self.pool.peak_bytes, sum(graph.size_bytes for graph in self.pool.graphs))
        if self.spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.pool.routed, self.ended, gpu.generator_stuck = False, True, False

    def instantiate(self):
        assert self.ended and self.keep_graph

    def replay(self):
        assert self.ended and gpu.capturing is None
        for func, args, kwargs, outputs in self.kernels:
            results = func(*args, **kwargs)
            for output, result in zip(outputs, tree_leaves(results), strict=False):
                output.copy_(result)

    def __del__(self):
        self.pool.users -= self.ended


class Device(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, gpu.capturing
        if graph is None:
            if gpu.generator_stuck and torch.Tag.nondeterministic_seeded in func.tags:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            return func(*args, **kwargs)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default:
            synchronize()
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            graph.kernels.append((func, args, kwargs, []))
            return kwargs.get("out", args[0])
        if func in MATMULS:
            workspaces.setdefault(graph.pool.stream, graph.pool)
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        shapes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        result = tree_map_only(torch.Tensor, rubbish, shapes)
        graph.kernels.append((func, args, kwargs, tree_leaves(result)))
        graph.size_bytes += sum(tensor.nbytes for tensor in tree_leaves(result))
        return result


def rubbish(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).fill_(77)


def synchronize(device=None):
    if gpu.capturing is not None:
        gpu.capturing.spoilt = True
        raise RuntimeError("operation not permitted when stream is capturing")


@contextlib.contextmanager
def use_stream(stream):
    previous, gpu.stream = gpu.stream, stream
    try:
        yield
    finally:
        gpu.stream = previous


def empty_cache():
    synchronize()
    if not any(pool.routed for pool in pools.values()):
        for pool in pools.values():
            if not pool.users:
                pool.peak_bytes = 0


def memory_snapshot():
    segments = []
    for handle, pool in pools.items():
        held_bytes = WORKSPACE_BYTES if pool in workspaces.values() else 0
        if size_bytes := -(-pool.peak_bytes // SEGMENT_BYTES) * SEGMENT_BYTES + held_bytes:
            sizes = {"total_size": size_bytes, "allocated_size": held_bytes}
            segments.append({"stream": pool.stream, "segment_pool_id": handle, **sizes})
    return segments


def total(size):
    return sum(segment[size] for segment in memory_snapshot())


def memory_stats(device):
    sizes = {"reserved_bytes": total("total_size"), "allocated_bytes": total("allocated_size")}
    return {name: {"all": {"current": size, "peak": size}} for name, size in sizes.items()}


def end_routing(device, handle):
    if not pools[handle].routed:
        raise RuntimeError("not currently recording to mempool_id")
    pools[handle].routed = False


def release_pool(device, handle):
    pools[handle].users -= 1
    assert pools[handle].users >= 0


DEFAULT_STREAM = gpu.stream = Stream()


def install():
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        Stream=Stream,
        stream=use_stream,
        synchronize=synchronize,
        empty_cache=empty_cache,
        memory_snapshot=memory_snapshot,
        memory_stats_as_nested_dict=memory_stats,
        is_available=lambda: True,
        is_current_stream_capturing=lambda: gpu.capturing is not None,
        current_stream=lambda: gpu.stream,
        get_allocator_backend=lambda: "native",
        current_device=lambda: 0,
        current_blas_handle=lambda: 1,
        device=lambda device: contextlib.nullcontext(),
        graph_pool_handle=lambda: (0, next(numbers)),
        memory_reserved=lambda device=None: total("total_size"),
        mem_get_info=lambda device=None: (TOTAL_BYTES - total("total_size"), TOTAL_BYTES),
        reset_peak_memory_stats=lambda device: None,
        get_device_properties=lambda device: types.SimpleNamespace(is_integrated=0, total_memory=TOTAL_BYTES, uuid=0),
    )
    vars(torch._C).update(
        _cuda_endAllocateToPool=end_routing,
        _cuda_releasePool=release_pool,
        _cuda_clearCublasWorkspaces=workspaces.clear,
    )
    Device().__enter__()
