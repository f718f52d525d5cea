"""Whether a thread of this process is inside a kernel compiler, going by its Python stack."""

import sys
import traceback

# Only code that runs while compiling. Much of these packages is on the stack of every compiled step as well.
_PATHS = (
    "/triton/compiler/",
    "/triton/backends/nvidia/compiler.py",
    "/triton/runtime/build.py",
    "/triton/testing.py",  # the autotuner's timing
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/_inductor/async_compile.py",
    "/torch/utils/cpp_extension.py",
    "/flashinfer/jit/",
    "/tilelang/engine/",
    "/tilelang/cache/",
    "/cutlass/base_dsl/compiler.py",
    "/tvm_ffi/cpp/",
)
_LAUNCHES = ("runner", "launch_metadata")  # in Triton's compiler module


def in_this_process() -> bool:
    return any(
        any(path in frame.f_code.co_filename for path in _PATHS) and frame.f_code.co_name not in _LAUNCHES
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )
