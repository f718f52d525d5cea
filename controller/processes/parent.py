"""`tidegate serve` itself: it starts the controller again if that dies. It imports little, to stay small."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, BinaryIO

from tidegate.controller.processes.family import HURRY_SIGNAL, Family, program, stop_signals

FIRST_WAIT_S, MAX_WAIT_S = 0.25, 30
STABLE_S = 60
FIRST_BOOT_TRIES, SUCCESSOR_TRIES = 3, 8


class Parent:
    def __init__(self, family: Family, news: BinaryIO) -> None:
        self._family, self._news = family, news
        self._facts: dict[str, Any] = {}  # what the controllers have told
        self._controller: subprocess.Popen[bytes] | None = None
        self._sweeper: subprocess.Popen[bytes] | None = None
        self._stopping = False

    def supervise(self, arguments: list[str]) -> int:
        """Returns the exit status."""
        for number in stop_signals():
            signal.signal(number, self._stop)
        in_a_row, facts = 0, self._facts
        while not self._stopping:
            started = time.monotonic()
            self._controller = self._family.start("controller", json.dumps(facts), *arguments)
            if self._stopping:  # the signal came in between
                self._controller.terminate()
            code = self._controller.wait()
            self._read_news()
            status, served = facts.pop("status", None), facts.get("served")
            in_a_row = 1 if time.monotonic() - started > STABLE_S and served else in_a_row + 1
            # A controller that could not take over leaves an engine unwatched, so another tries. An embedded Ray
            # would end with us, and take the engine along.
            unwatched = bool(status and "name" in facts and not facts.get("nothing_left"))
            tries_again = self._stopping or in_a_row < SUCCESSOR_TRIES or (served and self._embedded_ray_lives())
            if status is not None and not (unwatched and tries_again):
                return self._finish(status, sweep=False)
            if self._stopping or facts.get("stopping") or facts.get("nothing_left"):
                break
            ending = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            if "name" not in facts or (in_a_row >= FIRST_BOOT_TRIES and not served):
                _say(f"error: the controller {ending}")
                self._finish(1, sweep=True)
                return 1
            wait_s = min(MAX_WAIT_S, FIRST_WAIT_S * 2 ** min(in_a_row - 1, 10))
            _say(f"The controller {ending}. Its workers run on, and a new one starts in {wait_s:g} s.")
            deadline = time.monotonic() + wait_s
            while time.monotonic() < deadline and not self._stopping:
                time.sleep(0.05)
        return self._finish(0, sweep=True)

    def _embedded_ray_lives(self) -> bool:
        host, _, port = self._facts.get("ray_address", "").rpartition(":")
        with contextlib.suppress(OSError, ValueError), socket.create_connection((host, int(port)), timeout=10):
            return True
        return False

    def _read_news(self) -> None:
        for line in (self._news.read() or b"").splitlines():
            self._facts.update(json.loads(line))

    def _stop(self, *_: object) -> None:
        again, self._stopping = self._stopping, True
        self._arm_sweeper()
        if self._controller is not None:
            self._controller.send_signal(HURRY_SIGNAL if again else signal.SIGTERM)

    def _arm_sweeper(self) -> None:
        """It acts once its input closes. `ray job stop` kills us 3 s after its signal, and a drain takes longer."""
        self._read_news()
        if self._sweeper is None and "name" in self._facts and not self._facts["embedded"]:
            command = [
                "/bin/sh",
                "-c",
                'read -r _; exec "$@"',
                "sh",
                *program("sweeper"),
                self._facts["name"],
                str(self._family.folder),
            ]
            self._sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def _finish(self, status: int, sweep: bool) -> int:
        if sweep:
            self._arm_sweeper()
        if self._sweeper is not None:
            if not sweep:
                self._sweeper.kill()
            self._sweeper.communicate()
        return self._sweeper.returncode if sweep and self._sweeper else status


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def main() -> int:
    lifeline, held = os.pipe()
    told, news = os.pipe()
    os.set_blocking(told, False)
    family = Family(Path(tempfile.mkdtemp(prefix="tidegate-serve-")), lifeline, news)
    with (family.folder / "ray.lock").open("w") as ray_lock, os.fdopen(told, "rb", buffering=0) as lines:
        status = Parent(family, lines).supervise(sys.argv[1:])
        os.close(held)
        fcntl.flock(ray_lock, fcntl.LOCK_EX)  # a private Ray holds it until it has ended
    shutil.rmtree(family.folder, ignore_errors=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
