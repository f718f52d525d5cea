"""Waits as ranks do, in real PyTorch, and prints how each wait has ended. Its argument is a folder."""

import datetime
import json
import multiprocessing
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

from tidegate.adapters.patching.hooks import hooked
from tidegate.adapters.waiting import build_locks, collectives

FOLDER = Path(sys.argv[1])
PROCESSES = multiprocessing.get_context("fork")
STOCK_TIMEOUT_S, COMPILE_S = 1, 2.5  # in place of 10 and 15 minutes
build_locks.RECHECK_S = 0.2


def reduce_as(rank, name, hooks, ready):
    dist.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=STOCK_TIMEOUT_S)
    ready.wait()
    with hooked(hooks):
        dist.init_process_group("gloo", f"file://{FOLDER}/{name}", rank=rank, world_size=2)
        group = dist.new_group([0, 1])
    time.sleep(COMPILE_S * rank)
    try:
        dist.all_reduce(torch.ones(1), group=group)
    except RuntimeError:
        sys.exit(1)


def outlasts_a_compile(name, hooks):
    ready = PROCESSES.Barrier(2)
    ranks = [PROCESSES.Process(target=reduce_as, args=(rank, name, hooks, ready)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return ranks[0].exitcode == 0


def load(folder, build):
    """Run PyTorch's own code around the lock, with `build` in place of the compiler."""
    cpp_extension._write_ninja_file_and_build_library = lambda **_: build()
    cpp_extension._import_module_from_library = lambda *_: None
    cpp_extension.load(folder.name, [str(FOLDER / "kernel.cpp")], build_directory=str(folder))


def start_building(folder, hooks):
    """Return a process that is in the middle of a build, and the file that lets it finish."""
    folder.mkdir()
    building, finish = PROCESSES.Event(), folder / "finish"

    def build():
        building.set()
        while not finish.exists():
            time.sleep(0.02)

    def run():
        with hooked(hooks):
            load(folder, build)

    (owner := PROCESSES.Process(target=run)).start()
    building.wait()
    return owner, finish


def after_another_build(name, owners_hooks, fate):
    """Return what this process does when the owner is killed before it starts, is killed later, or finishes."""
    owner, finish = start_building(folder := FOLDER / name, owners_hooks)
    if fate == "killed before":
        owner.kill()
        owner.join()
    builds = []
    waiter = threading.Thread(target=load, args=(folder, lambda: builds.append(1)), daemon=True)
    waiter.start()
    if fate != "killed before":
        waiter.join(1)
        assert waiter.is_alive() and (folder / "lock").exists() and not builds
        owner.kill() if fate == "killed meanwhile" else finish.touch()
        owner.join()
        assert fate != "finishes" or owner.exitcode == 0
    waiter.join(30)
    assert not waiter.is_alive() and not (folder / "lock").exists()
    return "builds" if builds else "loads"


def with_lock_hooks(*arguments):
    with hooked(build_locks.hooks()):
        return after_another_build(*arguments)


def main():
    (FOLDER / "kernel.cpp").touch()
    results = {"stock": outlasts_a_compile("stock", {}), "hooked": outlasts_a_compile("hooked", collectives.hooks(60))}
    dist.distributed_c10d.default_pg_nccl_timeout = datetime.timedelta(seconds=600)  # a CPU build has none
    with hooked(collectives.hooks(3780)):
        results["nccl_s"] = dist.distributed_c10d._get_default_timeout(dist.Backend.NCCL).total_seconds()
    stock_acquire = cpp_extension.FileBaton.try_acquire
    as_stock = {target: lambda _, baton: stock_acquire(baton) for target in build_locks.hooks()}
    for fate in ("killed before", "killed meanwhile", "finishes"):
        owners = {"stock": as_stock, "hooked": {}}  # a forked owner inherits this process's hook
        results[fate] = [with_lock_hooks(f"{kind}_{fate[-4:]}", hooks, fate) for kind, hooks in owners.items()]
    print(json.dumps(results))


main()
