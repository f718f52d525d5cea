"""Two hosts with a cable between them: the tests' own network namespace and a second one. Neither has a way out.

Each has a home and a /tmp of its own, and an environment with Ray and no Tidegate. They become a cluster through the
commands in the operations guide, and have no setting that the guide does not mention.
"""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import tomllib
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.support import namespaces
from tests.support.namespaces import ROOT, Client, Host
from tests.support.serve import MARK, eventually, marked, named, require_isolation
from tidegate.workers.runtimes.process import kill_all

RAY_ENV, WHEELS, GRPCURL_ENV = ROOT / "build/ray-env", ROOT / "build/wheels", ROOT / "build/grpcurl"
HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # as in the guide
GUIDE = ROOT / "docs/operations.md"


def install():
    namespaces.install()
    subprocess.run([sys.executable, "-m", "venv", RAY_ENV], check=True)
    subprocess.run([RAY_ENV / "bin/pip", "install", "--quiet", f"ray[default]=={version('ray')}"], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = [need for need in project["project"]["dependencies"] if not re.match(r"ray\b", need)]
    needs += project["build-system"]["requires"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", WHEELS, *needs], check=True)
    if not Path(grpcurl()).exists():
        assert shutil.which("micromamba"), "the tests need grpcurl on the PATH, or micromamba to install it"
        subprocess.run(["micromamba", "create", "-qy", "-p", GRPCURL_ENV, "-c", "conda-forge", "grpcurl"], check=True)


def grpcurl():
    return shutil.which("grpcurl") or str(GRPCURL_ENV / "bin/grpcurl")


def documented(start):
    """The one command in the operations guide that starts so."""
    (command,) = (line for line in documented_commands() if line.startswith(start))
    return command


def documented_commands():
    blocks = re.findall(r"^```sh\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    return re.findall(r"^(?:.*\\\n)*.+", "".join(blocks), re.MULTILINE)


class TwoHosts:
    """Commands run in `folder`, which stands for a clone of the repository. Both hosts see it, and all in `shared`."""

    def __init__(self, folder, shared):
        require_isolation()
        self.folder, self._shared = folder, [folder, ROOT, sys.base_prefix, *shared]
        self._mark, self._ending = secrets.token_hex(), threading.Event()
        self._stack, self._ssh = contextlib.ExitStack(), Client(folder / "ssh")
        self.hosts, self.rays, self._lines = {}, {}, []
        (folder / "deploy").symlink_to(ROOT / "deploy")

    def __enter__(self):
        with self._stack as stack:
            for address in (HEAD, OTHER):
                host = Host(self.folder / address, address, self._shared, own_network=address != HEAD)
                self.hosts[address] = stack.enter_context(host)
            namespaces.ip(f"link add cable type veth peer name cable netns {self.hosts[OTHER].pid}")
            stack.callback(namespaces.ip, "link del cable")
            stack.callback(self._end_all)
            for address, host in self.hosts.items():
                host.plug("cable", address)
            self.hosts[OTHER].start_sshd(self._ssh)
            (pip := self.hosts[HEAD].home / ".config/pip").mkdir(parents=True)  # stands in for the package index
            (pip / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {WHEELS}\n")

            self.shell(documented("echo '{}' >"))
            self._start_ray(HEAD)
            self.without_token = self.run(documented(f"deploy/start-ray {OTHER}"), OTHER)
            self.shell(documented(f"ssh {OTHER}"))
            self._start_ray(OTHER)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def ip(self, host, command):
        self.hosts[host].ip(command)

    def run(self, line, host=HEAD):
        return subprocess.run(self._on(host, line), capture_output=True, text=True, timeout=300)

    def shell(self, line):
        done = self.run(line)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ask(self, code):
        """What it prints last, in a driver."""
        start = f"import ray; ray.init('{HEAD}:6379', logging_level='ERROR')"
        return self.shell(f'python -c "{start}; {code}"').splitlines()[-1]

    def have_not_run(self):
        """The commands of the guide that no host has run."""
        return [command for command in documented_commands() if not any(command in line for line in self._lines)]

    def kill_ray(self, host, name):
        """Kill that process of a host's Ray, and wait until its service has started Ray again."""
        starts = self._starts(host)
        kill_all(named(psutil.Process(self.rays[host].pid).children(recursive=True), name))
        eventually(lambda: self._starts(host) > starts, 180)

    def _starts(self, host):
        return (self.folder / f"ray-{host}.log").read_text().count("Ray runtime started")

    def processes(self):
        return marked(self._mark)

    def _on(self, host, line):
        """The last two variables only let the tests find the processes."""
        self._lines.append(line)
        env = {"PATH": f"{RAY_ENV}/bin:{self._ssh.bin}:{os.environ['PATH']}", "HOME": self.hosts[host].home}
        words = (f"{name}={value}" for name, value in (env | {MARK: self._mark, "SPT_NOENV": 1}).items())
        return [*self.hosts[host].enter, "env", "-i", f"--chdir={self.folder}", *words, "sh", "-c", line]

    def _start_ray(self, host):
        (log := self.folder / f"ray-{host}.log").touch()
        threading.Thread(target=self._keep_ray_running, args=(host, log), daemon=True).start()
        eventually(lambda: self._starts(host), 180)

    def _keep_ray_running(self, host, log):
        """As `deploy/ray.service` does."""
        command = self._on(host, documented(f"deploy/start-ray {host}"))
        while not self._ending.wait(1):
            with log.open("a") as output:
                self.rays[host] = subprocess.Popen(command, stdout=output, stderr=output)
            self.rays[host].wait()

    def _end_all(self):
        self._ending.set()
        while left := self.processes():
            kill_all(left)
