"""Hold the gateway's sockets, so that no connection is ever refused, and replace a gateway that dies or freezes."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from tidegate.workers.runtimes.reaper import is_alive

LOOK_S = 0.1
FROZEN_LOOKS = 150  # counted, not timed: the whole machine may have stood still
QUICK_DEATH_S = 1


class Inherited(NamedTuple):
    listener: int
    control: int
    node_pid: int  # the Ray node's process, with which the gateway ends
    port: int
    host: str

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Inherited":
        return cls(int(words[0]), int(words[1]), int(words[2]), int(words[3]), words[4])


def command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", f"tidegate.workers.gateway.{module}", *map(str, arguments)]


def keep(inherited: Inherited) -> None:
    while is_alive(inherited.node_pid):
        (pulses, pulse), started = os.pipe(), time.monotonic()
        passed = [pulse, inherited.listener, inherited.control]
        gateway = subprocess.Popen(command("server", pulse, *inherited), pass_fds=passed)
        os.close(pulse)
        if not _await_end(pulses):
            gateway.kill()
        os.close(pulses)
        if gateway.wait() == 0:
            return
        if gateway.returncode > 0 and time.monotonic() < started + QUICK_DEATH_S:
            time.sleep(QUICK_DEATH_S)


def _await_end(pulses: int) -> bool:
    """False if it has frozen."""
    missed = 0
    while missed < FROZEN_LOOKS:
        if not select.select([pulses], [], [], LOOK_S)[0]:
            missed += 1
        elif os.read(pulses, 4096):
            missed = 0
        else:
            return True
    return False


if __name__ == "__main__" and not os.fork():  # Ray ends a worker's children with it
    keep(Inherited.from_words(sys.argv[1:]))
