"""A rank is killed while PyTorch builds a kernel for it, with the real ninja and the real compiler."""

import os
import time

import psutil

from benchmarks.fault_soak.soak import Faults, Soak, Status, seconds_since
from tests.support.faults import injected
from tests.support.serve import BOOT_TIMEOUT_S, eventually, named

WATCHED_S = 5  # in which the other rank must leave the living owner's lock alone
REMOVED = "which a dead process has left behind"


def faults(soak: Soak) -> Faults:
    served = soak.served
    build = served.folder / "kernel-cache"
    lock, header = build / "lock", build / "kernel.h"

    def removed_locks() -> int:
        return sum(log.read_text().count(REMOVED) for log in served.folder.glob("state/*/engine-*.log"))

    def has_the_lock(rank: psutil.Process) -> bool:
        return str(lock) in (file.path for file in rank.open_files())

    def await_building_ranks() -> list[psutil.Process]:
        eventually(lambda: len(list(build.glob("rank-*"))) == 2, BOOT_TIMEOUT_S)
        return [psutil.Process(int(path.name.removeprefix("rank-"))) for path in build.glob("rank-*")]

    def kill_while_building(_: Status) -> None:
        build.mkdir()
        os.mkfifo(header)  # the compiler waits here, so the build lasts until its rank is killed
        with injected(served, kernel=build):
            served.cli("restart", "--no-wait")
            ranks = await_building_ranks()
            (owner,) = eventually(lambda: [rank for rank in ranks if named(rank.children(recursive=True), "cc1plus")])
            compilers = owner.children(recursive=True)
            time.sleep(WATCHED_S)
            assert has_the_lock(owner) and not removed_locks(), "a living rank has lost its lock"

            owner.kill()
            started = time.monotonic()
            eventually(lambda: not {*ranks, *compilers} & {*served.processes()})
            assert lock.exists(), "the killed ranks have left no lock"
            removed_before = removed_locks()
            header.unlink()
            header.touch()
            eventually(lambda: soak.status()["state"] == "ready", BOOT_TIMEOUT_S, every_s=1)
        soak.result["ready_after_a_killed_build_s"] = seconds_since(started)
        assert removed_locks() > removed_before and not lock.exists() and (build / "kernel.so").exists()

    return {"a rank is killed while it builds a kernel": kill_while_building}
