"""Lets a benchmark read and cap the allocator of a stock engine, over a socket in ALLOCATOR_PORTS for each process."""

import json
import os
import socket
import sys
import threading
from typing import Any


def answer(cap_bytes: int) -> dict[str, int]:
    """Return the peaks since the last call, and what stays reserved once the cache is given back."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return {}
    peaks = {"reserved_peak": torch.cuda.max_memory_reserved(), "allocated_peak": torch.cuda.max_memory_allocated()}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if cap_bytes:
        torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
    return {**peaks, "reserved": torch.cuda.memory_reserved(), "allocated": torch.cuda.memory_allocated()}


def serve() -> None:
    with socket.create_server(f"{os.environ['ALLOCATOR_PORTS']}/{os.getpid()}", family=socket.AF_UNIX) as listener:
        while True:
            with listener.accept()[0] as link:
                link.sendall(json.dumps(answer(int(link.recv(64)))).encode())


def start() -> None:
    threading.Thread(target=serve, daemon=True).start()


start()
os.register_at_fork(after_in_child=start)
