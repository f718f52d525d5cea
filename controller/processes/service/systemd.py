"""The user's own systemd and logind on this machine, through `systemctl --user` and `loginctl`."""

import contextlib
import getpass
import os
import shutil
import subprocess
import time
from pathlib import Path

from tidegate.controller.errors import Refusal, TidegateError

CALL_TIMEOUT_S = 60
MANAGER_START_S = 10


def unit_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")


def machine_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/etc/machine-id").read_text().strip()
    return ""


def systemctl(*words: str) -> str:
    """Return the output. A stop takes as long as its unit allows, so that is the deadline here."""
    return _call("systemctl", "--user", *words, timeout_s=None)


def is_running(unit: str) -> bool:
    return systemctl("show", "--property=SubState", "--value", unit) == "running"


def forget_failures(unit: str) -> None:
    with contextlib.suppress(TidegateError):  # a unit that is not loaded has none
        systemctl("reset-failed", unit)


def turn_lingering_on() -> bool:
    """Have the user's systemd run from boot on, with nobody logged in. Return false if it did already."""
    if not (shutil.which("systemctl") and shutil.which("loginctl")):
        raise Refusal("a service needs systemd, and `systemctl` or `loginctl` is not on the PATH")
    if _lingers():
        return False
    cause = "it is still off"
    try:
        _call("loginctl", "--no-ask-password", "enable-linger", str(os.getuid()))
    except TidegateError as error:
        cause = str(error)
    if not _lingers():
        raise Refusal(
            f"a service starts at boot only with lingering, which cannot be turned on: {cause}",
            f"Have an administrator run `sudo loginctl enable-linger {getpass.getuser()}` there, and install again.",
        )
    return True


def turn_lingering_off() -> None:
    _call("loginctl", "--no-ask-password", "disable-linger", str(os.getuid()))


def await_manager() -> None:
    """Wait for the user's systemd, which lingering may only just have started."""
    deadline = time.monotonic() + MANAGER_START_S
    while True:
        try:
            _call("systemctl", "--user", "show", "--property=Version")
            return
        except TidegateError as error:
            if time.monotonic() > deadline:
                raise Refusal(f"this user's systemd does not answer: {error}") from None
        time.sleep(0.5)


def _lingers() -> bool:
    with contextlib.suppress(TidegateError):  # logind does not know a user who neither lingers nor is logged in
        return _call("loginctl", "show-user", str(os.getuid()), "--property=Linger", "--value") == "yes"
    return False


def _call(*command: str, timeout_s: float | None = CALL_TIMEOUT_S) -> str:
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ}  # `su` and `sudo` do not set it
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=env, timeout=timeout_s
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TidegateError(f"`{' '.join(command)}` failed: {error}") from None
    if done.returncode:
        raise TidegateError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")
    return done.stdout.strip()
