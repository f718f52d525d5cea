"""One memory pool with its capture stream: capturing into it, surviving a capture that CUDA rejects, and freeing it."""

import contextlib
import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tidegate.adapters.graphs.values import Input
from tidegate.adapters.memory.pools import Usage

# cuBLAS keeps a workspace for every stream that it has seen, so streams are used again.
_spare_streams: list[Any] = []


class Pool:
    """Use it under `pools.lock`. After a capture has raised, it is good only for `close`."""

    def __init__(self) -> None:
        self.device = torch.cuda.current_stream().device
        spare = next((stream for stream in _spare_streams if stream.device == self.device), None)
        if spare is not None:
            _spare_streams.remove(spare)
        # PyTorch deals out a few streams in turn. Engines capture on those of normal priority.
        self._stream = torch.cuda.Stream(priority=-1) if spare is None else spare
        self._hand_back = weakref.finalize(self, _spare_streams.append, self._stream)
        self._handle = torch.cuda.graph_pool_handle()
        self._anchor: Any = None  # PyTorch forbids a pool's use once its last graph has gone
        self._inputs: dict[Input, torch.Tensor] = {}

    def static(self, wanted: Input) -> torch.Tensor:
        """Return the tensor that all positions share. Made on the pool's stream, it takes no block of the caller's."""
        if wanted not in self._inputs:
            with torch.cuda.stream(self._stream), torch.inference_mode(False):
                self._inputs[wanted] = torch.empty(wanted.shape, dtype=wanted.dtype, device=self.device)
        return self._inputs[wanted]

    def capture(self, work: Callable[[], Any]) -> tuple[Any, Any]:
        """Runs the host code of `work`, and none of its kernels. Returns the graph and what `work` returned."""
        if self._anchor is None:
            torch.cuda.current_blas_handle()  # this thread's first one cannot be made during a capture
        with self._aside():
            if self._anchor is None:
                self._anchor, _ = self._record(self._token_work, self._handle)
            return self._record(work, self._handle)

    def instantiate(self, graph: Any) -> int:
        """Make a captured graph ready to replay. Returns what the driver took for that, past the allocator."""
        free_bytes = torch.cuda.mem_get_info(self.device)[0]
        graph.instantiate()
        return max(0, int(free_bytes - torch.cuda.mem_get_info(self.device)[0]))

    def usage(self) -> Usage:
        segments = [
            segment for segment in torch.cuda.memory_snapshot() if segment["stream"] == self._stream.cuda_stream
        ]
        total_bytes = sum(segment["total_size"] for segment in segments)
        allocated_bytes = sum(segment["allocated_size"] for segment in segments)
        return Usage(total_bytes, allocated_bytes)

    def wait(self) -> None:
        """Call this before dropping the pool's graphs."""
        torch.cuda.synchronize(self.device)

    def close(self) -> None:
        """Call this once its graphs and their results are dropped, from any thread."""
        self._anchor = None
        self._inputs.clear()
        self._hand_back()
        with torch.cuda.device(self.device):  # the sampler's thread has chosen none
            torch.cuda.empty_cache()
            if self.device.type == "cuda":
                _trim_driver(self.device)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        caller = torch.cuda.current_stream()
        collecting = gc.isenabled()
        caching = torch.is_autocast_cache_enabled()
        self._stream.wait_stream(caller)  # beginning a capture writes the generator's seed, which replays read
        gc.disable()  # collecting a dead graph would spoil the capture
        torch.set_autocast_cache_enabled(False)  # a cached cast is freed while the graph still reads it
        try:
            with torch.cuda.stream(self._stream), torch.no_grad():
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            if collecting:
                gc.enable()
            caller.wait_stream(self._stream)

    def _record(self, work: Callable[[], Any], handle: Any) -> tuple[Any, Any]:
        graph = torch.cuda.CUDAGraph(keep_graph=True)  # so that one that is thrown away is never instantiated
        try:
            _begin(graph, handle)
        except RuntimeError:
            self._recover(graph, handle, began=False)
            raise
        try:
            result = work()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error is the cause
                self._end(graph, handle)
            raise
        self._end(graph, handle)
        return graph, result

    def _end(self, graph: Any, handle: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._recover(graph, handle, began=True)
            raise

    def _recover(self, graph: Any, handle: Any, began: bool) -> None:
        """Finish what PyTorch leaves half done when CUDA rejects a capture."""
        # The page-locked allocator may keep a pointer to the graph, and its destructor may release the pool again.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
        with contextlib.suppress(RuntimeError):  # newer releases have done it
            torch._C._cuda_endAllocateToPool(self.device.index, handle)  # until then `empty_cache` frees nothing
            began = True
        if began:
            torch._C._cuda_releasePool(self.device.index, handle)
        # The generator refuses to draw numbers until it has seen a capture end well.
        with contextlib.suppress(RuntimeError):
            token = torch.cuda.CUDAGraph()
            _begin(token, torch.cuda.graph_pool_handle())
            try:
                self._token_work()
            finally:
                token.capture_end()

    def _token_work(self) -> None:
        torch.zeros(1, device=self.device)  # an empty graph draws a warning


def sweep() -> None:
    """Free what closed pools have left. Call it from the thread that runs the model: no matmul may be under way.

    Older releases of PyTorch keep cuBLAS's workspace in the pool. It can only be freed together with those of all other
    streams, so it stays while anyone else has graphs, which would go on writing to theirs.
    """
    for free in (torch._C._cuda_clearCublasWorkspaces, gc.collect):
        pooled = {segment["stream"] for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])}
        if pooled and pooled <= {stream.cuda_stream for stream in _spare_streams}:
            free()
            torch.cuda.empty_cache()


def _trim_driver(device: Any) -> None:
    """The driver keeps the memory of destroyed graphs until it runs short, so ask it for more than it can give.

    Not on an integrated GPU, where it might squeeze the host to find that much.
    """
    if not torch.cuda.get_device_properties(device).is_integrated:
        driver = ctypes.CDLL("libcuda.so.1")
        address = ctypes.c_uint64()
        if not driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(torch.cuda.mem_get_info(device)[1])):
            driver.cuMemFree_v2(address)


def _begin(graph: Any, handle: Any) -> None:
    """It writes to tensors of the generator's, which the first graph of the process makes in the mode it is in."""
    try:
        with torch.inference_mode(False):  # tensors made so can be written in either mode
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
    except RuntimeError as error:
        if "inference" not in str(error):
            raise
        with torch.inference_mode():
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
