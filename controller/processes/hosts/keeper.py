"""Keep a host's Ray running, and on the first host `tidegate serve` too. It needs no SSH link."""

import contextlib
import os
import resource
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts import temporary
from tidegate.controller.processes.hosts.host_ray import HostRay, RayFailed, ray_env
from tidegate.controller.processes.hosts.orders import ORDERS_VARIABLE, Orders
from tidegate.workers.runtimes import reaper

POLL_S, BEACON_S, RETRY_S = 0.1, 0.5, 2
CONNECT_TIMEOUT_S = 5
REAP_TIMEOUT_S = 60
ALONE_S = 3600  # a host that cannot reach the first for so long gives up


class Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder, self._orders = folder, Orders.read(folder)
        self._signals = 0
        self._first_is_gone = False
        self._epoch = ""  # names the head's Ray, so that the others notice a new one at once

    def run(self) -> int:
        """Returns the exit status."""
        signal.signal(signal.SIGTERM, self._count_signal)
        orders, has_started = self._orders, False
        if orders.index == 0:
            beacon = socket.create_server((orders.addresses[0], orders.beacon_port))
            threading.Thread(target=self._shine, args=(beacon,), daemon=True).start()
        else:
            threading.Thread(target=self._watch_first, daemon=True).start()
        while not self._stops():
            if orders.index and not self._epoch:
                time.sleep(POLL_S)
                continue
            epoch, ray = self._epoch, HostRay(orders, self._folder)
            try:
                ray.await_start(lambda: bool(self._stops()))
                has_started = True
                if orders.index == 0:
                    return self._lead(ray)
                while not self._stops() and self._epoch == epoch:
                    ray.check()
                    time.sleep(POLL_S)
            except RayFailed as error:
                if not (has_started or self._stops()):
                    raise
                if not self._stops():
                    _say(f"Ray starts again on {orders.addresses[orders.index]}: {error}")
            finally:
                if orders.index == 0:
                    self._epoch = ""
                reaper.reap(os.getpid(), REAP_TIMEOUT_S)
                ray.remove()
            time.sleep(0 if self._stops() else RETRY_S)
        return 0

    def _lead(self, ray: HostRay) -> int:
        orders, self._epoch = self._orders, secrets.token_hex(8)
        env = ray_env(orders, self._folder) | orders.env
        env |= {"RAY_ADDRESS": f"{orders.addresses[0]}:{orders.ray_port}", ORDERS_VARIABLE: str(self._folder)}
        env |= {"TMPDIR": str(self._folder / "tmp"), "PYTHONIOENCODING": "utf-8"}
        while not self._stops():
            serve, passed_on = subprocess.Popen([*program("parent"), orders.own_command], env=env), 0
            while serve.poll() is None:
                ray.check()
                if self._stops() > passed_on:
                    serve.terminate()
                    passed_on += 1
                time.sleep(POLL_S)
            if serve.returncode >= 0:
                return serve.returncode
            if not self._stops():
                _say(f"`serve` was killed by signal {-serve.returncode}. Its workers run on, and a new one starts.")
                time.sleep(RETRY_S)
        return 0

    def _stops(self) -> int:
        return (self._folder / "stops").stat().st_size + self._signals + self._first_is_gone

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _shine(self, beacon: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError), beacon.accept()[0] as caller:
                caller.sendall(self._epoch.encode())

    def _watch_first(self) -> None:
        """A refusal comes from a host that is up and has no keeper. Silence may be only the cable."""
        first, heard_at = (self._orders.addresses[0], self._orders.beacon_port), time.monotonic()
        patience_s = 4 * CONNECT_TIMEOUT_S  # its keeper may not be listening yet
        while time.monotonic() - heard_at < ALONE_S:
            try:
                with socket.create_connection(first, CONNECT_TIMEOUT_S) as link:
                    self._epoch = link.recv(64).hex() or self._epoch
                heard_at, patience_s = time.monotonic(), 0
            except ConnectionRefusedError:
                if time.monotonic() - heard_at > patience_s:
                    break
            except OSError:
                pass
            time.sleep(BEACON_S)
        self._first_is_gone = True


def _clear_up_afterwards(folder: Path) -> None:
    """However this process ends, a child ends all that it has started. That child holds the folder's lock too."""
    keeper, (ended, held), last_output = os.getpid(), os.pipe(), Orders.read(folder).last_output
    if os.fork():
        os.read(ended, 1)  # until it has left the session
        return
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(held, b".")
        while os.getppid() == keeper:
            time.sleep(POLL_S)
        reaper.reap(keeper, REAP_TIMEOUT_S)
        if last_output:
            with contextlib.suppress(OSError):
                shutil.copy(folder / "output", last_output)  # with its mode
        temporary.keep_new_caches(folder / "tmp")
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, flush=True)


def main(folder: Path) -> None:
    _clear_up_afterwards(folder)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # Ray needs the first, and RDMA the second
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    try:
        temporary.make(folder / "tmp")
        status = Keeper(folder).run()
    except (RayFailed, OSError) as error:
        _say(f"error: Ray did not start: {error}")
        status = 1
    (folder / "status").write_text(str(status))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
