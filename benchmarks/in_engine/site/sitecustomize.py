"""What the benchmarks add to every process of an engine, stock or not."""

import importlib
import os

importlib.import_module("unit_norms")
if "ALLOCATOR_PORTS" in os.environ:
    importlib.import_module("allocator_port")
if "COMPILATIONS" in os.environ:
    importlib.import_module("count_compilations")
if "NAN_CHECK_TIMES" in os.environ:
    importlib.import_module("time_nan_check")
