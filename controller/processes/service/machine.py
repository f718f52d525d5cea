"""One machine's part of `service install` and `service remove`, in lines of JSON with the command.

An install has three steps, each at the command's word, so that all machines get ready before any changes, and all go
back if the first boot fails. A command that ends in between leaves what it has done.
"""

import contextlib
import dataclasses
import json
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidegate.controller import storage
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes import greeting, kept_config
from tidegate.controller.processes.family import program
from tidegate.controller.processes.hosts.orders import AWAITING_HOSTS, JOIN_TIMEOUT_S, say
from tidegate.controller.processes.service import systemd, units, variables
from tidegate.controller.processes.service.record import Service
from tidegate.controller.state.leases import service_file, user_folder

POLL_S = 0.5


class Installation:
    """A service's two files on this machine, and its unit in systemd."""

    def __init__(self, label: str) -> None:
        self.unit = units.name_of(label)
        self._unit_file = systemd.unit_folder() / self.unit
        self._file = service_file(label)
        self._lingering_mark = self._file.with_name("lingering")  # it is there if an install has turned that on
        self._earlier = {path: path.read_bytes() for path in (self._file, self._unit_file) if path.exists()}

    def prepare(self) -> None:
        if systemd.turn_lingering_on():
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._lingering_mark.touch()
        systemd.await_manager()

    def write(self, service: Service, timeouts: units.Timeouts) -> None:
        with storage.locked(self._file.parent):
            service.save()
        command = [*program("service.starting"), str(self._file)]
        text = units.text(service.label, command, service.index == 0, timeouts, systemd.machine_id())
        self._unit_file.parent.mkdir(parents=True, exist_ok=True)
        storage.save_whole(self._unit_file, text.encode())
        systemd.systemctl("daemon-reload")
        systemd.systemctl("enable", self.unit)
        systemd.forget_failures(self.unit)

    def go_back(self) -> None:
        """Put back the service that was there before, if any."""
        if not self._earlier:
            self.remove()
            return
        with storage.locked(self._file.parent):
            for path, content in self._earlier.items():
                save = storage.save_private if path == self._file else storage.save_whole
                save(path, content)
        systemd.systemctl("daemon-reload")

    def remove(self) -> None:
        if self._unit_file.exists():
            systemd.systemctl("disable", "--now", self.unit)
            systemd.forget_failures(self.unit)
            self._unit_file.unlink()
            systemd.systemctl("daemon-reload")
        with storage.locked(self._file.parent):
            self._file.unlink(missing_ok=True)
        self.tidy()

    def tidy(self) -> None:
        """Take away what all services share, once none is left. Lingering stays for other units that start at boot."""
        wants = self._unit_file.with_name("default.target.wants")
        if self._lingering_mark.exists() and not any(self._file.parent.glob("*.json")):
            if not any(wants.glob("*")):
                systemd.turn_lingering_off()
            self._lingering_mark.unlink()
        for folder in (self._file.parent, wants, wants.parent, wants.parent.parent):
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()


def install(request: dict[str, Any]) -> None:
    service = Service.from_plain(request["service"])
    timeouts = units.Timeouts(**request["timeouts"])
    installation = Installation(service.label)
    if not (_step(installation.prepare) and _next_word() == "install"):
        installation.tidy()
        return
    boots = service.index == 0 and not request["running_in"]

    def start() -> None:
        installation.write(_completed(service, request["passed_names"], request["running_in"]), timeouts)
        if boots:
            _boot(installation.unit, Path(service.log), timeouts.boot_s)
        elif service.index:
            systemd.systemctl("start", installation.unit)  # it waits for as long as the host has an agent

    _step(start)
    if _next_word() == "undo":
        _step(installation.go_back)


def _completed(service: Service, passed_names: list[str], running_in: str) -> Service:
    """Add what only this machine knows: a host's own variables, and the config that runs on it."""
    env = variables.kept(os.environ, passed_names) if service.orders else service.env
    service = dataclasses.replace(service, env=env | {"XDG_STATE_HOME": str(user_folder().parent)})
    if not running_in:
        return service
    if (running := kept_config.load(Path(running_in))) is None:
        raise TidegateError(f"{service.name} is just starting or ending; install again in a moment")
    return service.with_running_config(running, Path(running_in))


def _boot(unit: str, log: Path, boot_timeout_s: float) -> None:
    """Start the unit, and pass its output on until it serves. If it ends first, keep systemd from trying again."""
    systemd.systemctl("stop", unit)  # it may be between two tries of an earlier config
    log.unlink(missing_ok=True)
    systemd.systemctl("start", unit)
    shown = 0
    deadline = time.monotonic() + 2 * boot_timeout_s
    while time.monotonic() < deadline:
        has_command_ended = select.select([sys.stdin], [], [], POLL_S)[0]
        if has_command_ended:
            return
        is_running = systemd.is_running(unit)
        lines = log.read_text(errors="replace").split("\n")[:-1] if log.exists() else []
        for line in lines[shown:]:
            if is_running and line == greeting.HEADING:  # one replica or model is ready before all are
                return
            say({"line": line})
            # A service waits for its hosts with no end. In any other phase, the boot's own timeout comes first.
            deadline = time.monotonic() + (JOIN_TIMEOUT_S if AWAITING_HOSTS in line else 2 * boot_timeout_s)
        shown = len(lines)
        if not is_running:
            systemd.systemctl("stop", unit)
            hint = "" if lines else f"; `journalctl --user -u {unit}` says why"
            raise TidegateError(f"the service ended before it served{hint}")
    systemd.systemctl("stop", unit)
    raise TidegateError(f"the service has got no further; each machine has its own output, as in {log}")


def _step(action: Callable[[], None]) -> bool:
    """Do it, and tell the command how it went."""
    try:
        action()
    except (TidegateError, OSError) as error:
        say({"error": str(error)})
        return False
    say({"done": True})
    return True


def _next_word() -> Any:
    return json.loads(sys.stdin.buffer.readline() or "null")


if __name__ == "__main__":
    asked = _next_word()
    if "remove" in asked:
        _step(Installation(asked["remove"]).remove)
    else:
        install(asked)
