"""An emulated host: namespaces with a home, a /tmp and Debian's sshd of its own, and no way out."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import debian
from tests.support.serve import eventually
from tidegate.workers.runtimes.process import kill_all
from tidegate.workers.runtimes.reaper import is_alive

ROOT = Path(__file__).parents[2]
OPENSSH = ROOT / "build/openssh"
PLAIN_PATH = f"{sys.base_prefix}/bin:/usr/bin:/bin"
IP = shutil.which("ip") or "/usr/sbin/ip"
USER_ID, PORT = 1234, 2222


def install():
    if not (OPENSSH / "usr/sbin/sshd").exists():
        debian.unpack(OPENSSH, "openssh-server", "openssh-client", "libwrap0")


def ip(command, within=()):
    subprocess.run([*within, IP, *command.split()], check=True)


class Client:
    """An `ssh` in `bin`, with a key and a config of its own, since it does not look for those in $HOME."""

    def __init__(self, folder):
        self.bin, self.key, self.config = folder / "bin", folder / "key", folder / "config"
        self.known_hosts = folder / "known_hosts"
        self.bin.mkdir(parents=True)
        _make_key(self.key)
        self.config.write_text(f"IdentityFile {self.key}\nIdentityAgent none\nUserKnownHostsFile {self.known_hosts}\n")
        (self.bin / "ssh").write_text(f'#!/bin/sh\nexec {OPENSSH}/usr/bin/ssh -F {self.config} "$@"\n')
        (self.bin / "ssh").chmod(0o755)

    def add(self, path, text):
        with path.open("a") as file:
            file.write(text)


class Host:
    """It sees the machine's files, but for /tmp and those in `hidden`. Of these it sees only what is in `shared`."""

    def __init__(self, folder, address, shared, hidden=(), own_network=True):
        self.folder, self.address, self.home = folder, address, folder / "home"
        self.home.mkdir(parents=True)
        flags = ["--mount", "--net"] if own_network else ["--mount"]
        self._holder = subprocess.Popen(["unshare", *flags, "cat"], stdin=subprocess.PIPE)
        self.pid, self._sshd = self._holder.pid, None
        eventually(lambda: psutil.Process(self.pid).name() == "cat")
        self.enter = ["nsenter", f"--target={self.pid}", *flags]
        self._namespaces = {kind: Path(f"/proc/{self.pid}/ns/{kind}").readlink() for kind in ("mnt", "net")}
        if not own_network:
            del self._namespaces["net"]
        kept = {f"/run/kept/{index}": shlex.quote(str(path)) for index, path in enumerate((folder, OPENSSH, *shared))}
        steps = ["mount -t tmpfs tmpfs /run", "mkdir -m 755 /run/sshd"]
        steps += [f"mkdir -p {place}; mount --rbind {path} {place}" for place, path in kept.items()]
        # By /dev/shm, SGLang tells whether two ranks are on one host.
        private = (shlex.quote(str(path)) for path in ("/dev/shm", "/tmp", *hidden))
        steps += [f"mkdir -p {path}; mount -t tmpfs tmpfs {path}" for path in private]
        steps += [f"mkdir -p {path}; mount --rbind {place} {path}" for place, path in kept.items()]
        subprocess.run([*self.enter, "sh", "-ec", "\n".join(steps)], check=True)
        self._files_at_first = self._files()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while left := self._processes():
            kill_all(left)
        self._holder.communicate()

    def ip(self, command):
        ip(command, self.enter)

    def plug(self, interface, address):
        for command in ("link set lo up", f"address add {address}/24 dev {interface}", f"link set {interface} up"):
            self.ip(command)

    def is_up(self, interface):
        return b"state UP" in subprocess.check_output([*self.enter, IP, "link", "show", interface])

    def start_sshd(self, client, user="operator", path=PLAIN_PATH):
        """Any user but root is one with no privileges, in a user namespace."""
        key = self.folder / "host-key"
        _make_key(key)
        client.add(client.known_hosts, f"[{self.address}]:{PORT} {key.with_suffix('.pub').read_text()}")
        client.add(client.config, f"Match host {self.address}\n  Port {PORT}\n  User {user}\n")
        users = {user: (0 if user == "root" else USER_ID, self.home), "sshd": (65534, "/run/sshd")}
        passwd = "".join(f"{name}:*:{uid}:{uid}::{home}:/bin/sh\n" for name, (uid, home) in users.items())
        (self.folder / "passwd").write_text(passwd)
        subprocess.run([*self.enter, "mount", "--bind", self.folder / "passwd", "/etc/passwd"], check=True)
        settings = {
            "ListenAddress": f"{self.address}:{PORT}",
            "AuthorizedKeysFile": client.key.with_suffix(".pub"),
            "StrictModes": "no",
            "PidFile": "none",
            "SetEnv": f"PATH={path}",
        }
        libraries = ":".join(map(str, OPENSSH.glob("**/lib/*-linux-gnu")))
        as_user = [] if user == "root" else ["unshare", f"--map-user={USER_ID}", f"--map-group={USER_ID}"]
        command = [*self.enter, *as_user, OPENSSH / "usr/sbin/sshd", "-De", "-f", os.devnull, "-h", key]
        log = self.folder / "sshd.log"
        with log.open("w") as output:
            self._sshd = subprocess.Popen(
                [*command, *(f"-o{name}={value}" for name, value in settings.items())],
                env={"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": libraries},
                stderr=output,
            )
        eventually(lambda: log.read_text())
        assert "Server listening" in log.read_text(), log.read_text()

    def processes(self, word=""):
        """List all that was started on it with that word in its command line."""
        processes = []
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                if process.pid not in (self.pid, self._sshd and self._sshd.pid) and word in " ".join(process.cmdline()):
                    processes.append(process)
        return processes

    def leftovers(self):
        """Processes and temporary files."""
        return [*self.processes(), *sorted(self._files() - self._files_at_first)]

    def _files(self):
        return {path for folder in ("tmp", "dev/shm") for path in Path(f"/proc/{self.pid}/root", folder).iterdir()}

    def _processes(self):
        processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                namespaces = (Path(f"/proc/{process.pid}/ns/{kind}").readlink() for kind in self._namespaces)
                if set(namespaces) & set(self._namespaces.values()) and is_alive(process.pid):
                    processes.append(process)
        return processes


def _make_key(path):
    subprocess.run([OPENSSH / "usr/bin/ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
