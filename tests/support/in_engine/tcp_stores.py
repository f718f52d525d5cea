"""Makes PyTorch's TCP stores in the ways that the engines do, and prints where this process listens each time."""

import json
import socket

import psutil

from tidegate.adapters.access import rendezvous
from tidegate.adapters.patching.hooks import hooked


def listening():
    return sorted(c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN")


def main():
    import torch.distributed as dist

    hosts = {}
    store = dist.TCPStore("127.0.0.2", 0, None, True)
    store.set("tide", "in")
    assert dist.TCPStore("127.0.0.2", store.port).get("tide") == b"in"
    hosts["any port"], port = listening(), store.port
    del store

    dist.init_process_group("gloo", f"tcp://127.0.0.2:{port}", rank=0, world_size=1)
    shared = dist.TCPStore("127.0.0.2", port, is_master=True, multi_tenant=True)
    hosts["shared with a process group"] = [host for host in listening() if host != "127.0.0.1"]  # Gloo's own
    dist.destroy_process_group()
    del shared

    with socket.create_server(("127.0.0.2", 0)) as taken:
        try:
            dist.TCPStore("127.0.0.2", taken.getsockname()[1], is_master=True)
        except dist.DistNetworkError as error:
            hosts["taken port"] = "EADDRINUSE" in str(error)
    print(json.dumps(hosts))


with hooked(rendezvous.hooks()):
    main()
