"""`systemctl --user` and `loginctl`, emulated for one home. It runs under either name, and needs only Python.

Of a unit it obeys ExecStart, Restart, StartLimitBurst and a tenth of RestartSec. `systemctl boot` is its own command.
"""

import codecs
import configparser
import contextlib
import fcntl
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

UNITS = Path.home() / ".config/systemd/user"
WANTS = UNITS / "default.target.wants"
STATE = Path.home() / "emulated-systemd"


def loginctl(verb, *_):
    if verb == "show-user":
        print("yes" if (STATE / "lingers").exists() else "no")
    elif (STATE / "denies").exists():
        sys.exit("Could not enable linger: Access denied")
    elif verb == "enable-linger":
        (STATE / "lingers").touch()
    else:
        assert verb == "disable-linger"
        (STATE / "lingers").unlink()


def systemctl(verb, unit=None):
    if verb in ("enable", "disable", "start") and not (UNITS / unit).exists():
        sys.exit(f"Unit {unit} not found.")
    if verb == "enable":
        WANTS.mkdir(exist_ok=True)
        (WANTS / unit).unlink(missing_ok=True)
        (WANTS / unit).symlink_to(UNITS / unit)
    elif verb == "disable":
        (WANTS / unit).unlink(missing_ok=True)
        if "--now" in sys.argv:
            stop(unit)
    elif verb == "start":
        start(unit)
    elif verb == "stop":
        stop(unit)
    elif verb == "show":
        print(sub_state(unit) if unit else "Version=emulated")
    elif verb == "boot":
        for link in WANTS.glob("*") if (STATE / "lingers").exists() else ():
            start(link.name)
    elif verb == "supervise":
        supervise(unit)
    else:
        assert verb in ("daemon-reload", "reset-failed"), verb


def supervisor_of(unit):
    """Return the process id of the unit's supervisor, which holds a lock for as long as it lives."""
    with (STATE / f"{unit}.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            return int(lock.read())
    return None


def sub_state(unit):
    return (STATE / f"{unit}.state").read_text() if supervisor_of(unit) else "dead"


def start(unit):
    if supervisor_of(unit):
        return
    (STATE / f"{unit}.state").write_text("running")
    # Nothing of the caller's environment, but the mark by which a test finds its processes.
    env = {"HOME": str(Path.home()), "PATH": "/usr/bin:/bin"}
    env |= {name: os.environ[name] for name in ("TIDEGATE_TEST_RUN", "SPT_NOENV") if name in os.environ}
    with (STATE / f"{unit}.lock").open("w") as lock, (STATE / "journal").open("a") as journal:
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [sys.executable, __file__, "supervise", unit],
            cwd=Path.home(),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=journal,
            stderr=journal,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(str(supervisor.pid))


def stop(unit):
    if pid := supervisor_of(unit):
        (STATE / f"{unit}.stop").write_text(str(pid))
    while supervisor_of(unit):
        time.sleep(0.05)


def supervise(unit):
    def is_stopped():
        with contextlib.suppress(FileNotFoundError):
            return (STATE / f"{unit}.stop").read_text() == str(os.getpid())
        return False

    def enter(state):
        (STATE / f"{unit}.part").write_text(state)
        (STATE / f"{unit}.part").replace(STATE / f"{unit}.state")

    settings = configparser.ConfigParser(interpolation=None)
    settings.read(UNITS / unit)
    service = settings["Service"]
    words = [word.replace("%%", "%").replace("$$", "$") for word in re.findall(r'"([^"]*)"', service["ExecStart"])]
    command = [codecs.decode(word, "unicode_escape").encode("latin-1") for word in words]
    for _ in range(int(settings["Unit"]["StartLimitBurst"])):
        enter("running")
        process = subprocess.Popen(command, start_new_session=True)
        while process.poll() is None and not is_stopped():
            time.sleep(0.05)
        process.terminate()
        print(f"{unit} has ended with {process.wait()}", flush=True)
        is_clean = process.returncode in (0, -signal.SIGTERM)
        if is_clean and service["Restart"] == "on-failure":
            return
        enter("auto-restart")
        start_at = time.monotonic() + int(service["RestartSec"]) / 10
        while time.monotonic() < start_at and not is_stopped():
            time.sleep(0.05)
        if is_stopped():
            return
    print(f"{unit} has been started too often", flush=True)


if __name__ == "__main__":
    STATE.mkdir(exist_ok=True)
    program = loginctl if Path(sys.argv[0]).name == "loginctl" else systemctl
    program(*(word for word in sys.argv[1:] if not word.startswith("--")))
