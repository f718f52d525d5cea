"""What supervision costs in memory, and how soon it notices a dead rank: SGLang at TP2 on two workers, on the CPU."""

import subprocess
import sys
import time
from types import SimpleNamespace

import psutil

from benchmarks.harness import MIB, device_config, new_folder, publish
from tests.support.cluster import plain_cluster
from tests.support.serve import BOOT_TIMEOUT_S, Served, actors, agent_of, eventually, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

KILLS = 3
_BARE = """
import os, sys, ray
ray.init()
actor = ray.remote(type("Bare", (), {"pid": lambda self: os.getpid()})).options(num_cpus=0).remote()
print(ray.get(actor.pid.remote()), flush=True)
sys.stdin.read()
"""


def pss_mib(*pids: int) -> int:
    return round(sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / MIB)


def footprint(served: Served, cluster: SimpleNamespace) -> dict[str, object]:
    """Beside a bare driver and actor on the same cluster, so that all share their libraries alike."""
    for seed in range(10):
        served.complete(prompt_of(4000, seed), 4)
        served.scrape()
    status = served.json("status")
    agent = agent_of(status["ranks"][0]["pid"])
    with subprocess.Popen([sys.executable, "-c", _BARE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
        assert bare.stdout is not None
        return {
            "bare_actor": pss_mib(int(bare.stdout.readline())),
            "bare_driver": pss_mib(bare.pid),
            "controller_and_serve": pss_mib(status["controller_pid"], served.process.pid),
            "actors": [pss_mib(actor.pid) for actor in actors(cluster.processes())],
            "agent": pss_mib(agent.pid),
        }


def noticed_after_s(served: Served, rank: int) -> float:
    """From SIGKILL until the admin API shows the failure."""
    with served.stub() as admin:

        def status() -> pb.Status:
            return admin.GetStatus(pb.GetStatusRequest())

        eventually(lambda: status().state == pb.STATE_READY, BOOT_TIMEOUT_S, every_s=1)
        process, started = psutil.Process(status().ranks[rank].pid), time.perf_counter()
        process.kill()
        eventually(lambda: status().state == pb.STATE_RESTARTING, every_s=0.01)
        return round(time.perf_counter() - started, 2)


if __name__ == "__main__":
    config = device_config("sglang", "cpu") | {"parallel": {"tp": 2, "nodes": 2}}
    with plain_cluster() as cluster, Served(new_folder("supervision"), config) as served:
        pss = footprint(served.ready(), cluster)
        noticed = [noticed_after_s(served, number % 2) for number in range(KILLS)]
    publish("supervision", {"pss_mib": pss, "dead_rank_noticed_after_s": noticed})
