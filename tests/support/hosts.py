"""Two hosts with a cable between them: the tests' own network namespace and a second one. Neither has a way out.

Each runs Ray through `deploy/start-ray`, from an environment that has no Tidegate.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.support.serve import MARK, eventually, marked, require_isolation
from tidegate.workers.runtimes.process import kill_all

ROOT = Path(__file__).parents[2]
RAY_ENV, PACKED, GRPCURL_ENV = ROOT / "build/ray-env", ROOT / "build/packed", ROOT / "build/grpcurl"
HEAD, OTHER = "192.0.2.1", "192.0.2.2"


def install():
    subprocess.run([sys.executable, "-m", "venv", RAY_ENV], check=True)
    subprocess.run([RAY_ENV / "bin/pip", "install", "--quiet", f"ray[default]=={version('ray')}"], check=True)
    PACKED.mkdir(exist_ok=True)
    subprocess.run([ROOT / "deploy/pack", PACKED], env=os.environ | {"PYTHON": sys.executable}, check=True)
    if not Path(grpcurl()).exists():
        assert shutil.which("micromamba"), "the tests need grpcurl on the PATH, or micromamba to install it"
        subprocess.run(["micromamba", "create", "-qy", "-p", GRPCURL_ENV, "-c", "conda-forge", "grpcurl"], check=True)


def grpcurl():
    return shutil.which("grpcurl") or str(GRPCURL_ENV / "bin/grpcurl")


class TwoHosts:
    def __init__(self, logs):
        require_isolation()
        self._logs, self._mark, self._ending = logs, secrets.token_hex(), threading.Event()
        self._stack = contextlib.ExitStack()
        self.rays = {}
        self.env = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
        self.env |= {"PATH": f"{RAY_ENV / 'bin'}:{os.environ['PATH']}", MARK: self._mark, "SPT_NOENV": "1"}
        (home := logs / "home").mkdir()  # both hosts have it, and so the token that the head makes
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env["HOME"] = str(home)
        for name in ("PYTHONPATH", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
            self.env.pop(name, None)

    def __enter__(self):
        with self._stack as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
            self._holder = stack.enter_context(
                subprocess.Popen(["unshare", "--net", "--mount", "cat"], stdin=subprocess.PIPE)
            )
            eventually(lambda: psutil.Process(self._holder.pid).name() == "cat")
            for private in ("/dev/shm", folder):  # by the first, SGLang tells whether two ranks are on one host
                subprocess.run([*self.on(OTHER), "mount", "-t", "tmpfs", "tmpfs", private], check=True)
            self.ip(HEAD, f"link add cable type veth peer name cable netns {self._holder.pid}")
            stack.callback(self.ip, HEAD, "link del cable")
            stack.callback(self._end_all)
            for host in (HEAD, OTHER):
                for command in ("link set lo up", f"address add {host}/24 dev cable", "link set cable up"):
                    self.ip(host, command)
            for count, (host, flags) in enumerate({HEAD: [f"--temp-dir={folder}"], OTHER: []}.items(), 1):
                threading.Thread(target=self._keep_ray_running, args=(host, flags), daemon=True).start()
                eventually(lambda host=host: "Ray runtime started" in self._log(host).read_text(), 180)
                assert self.ask("print(len(ray.nodes()))") == str(count)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def on(self, host):
        return [] if host == HEAD else ["nsenter", f"--target={self._holder.pid}", "--net", "--mount"]

    def ip(self, host, command):
        subprocess.run([*self.on(host), shutil.which("ip") or "/usr/sbin/ip", *command.split()], check=True)

    def shell(self, line, folder=None):
        done = subprocess.run(line, shell=True, cwd=folder, env=self.env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ask(self, code):
        """What it prints last, in a driver."""
        start = f"import ray; ray.init('{HEAD}:6379', logging_level='ERROR')"
        return subprocess.check_output(
            [RAY_ENV / "bin/python", "-c", f"{start}; {code}"], env=self.env, text=True
        ).splitlines()[-1]

    def processes(self):
        return marked(self._mark)

    def _log(self, host):
        (path := self._logs / f"ray-{host}.log").touch()
        return path

    def _keep_ray_running(self, host, flags):
        """As `deploy/ray.service` does."""
        command = [*self.on(host), ROOT / "deploy/start-ray", host, HEAD, "--num-cpus=2", *flags]
        while not self._ending.wait(1):
            with self._log(host).open("a") as log:
                self.rays[host] = subprocess.Popen(
                    command, env=self.env | {"PYTHONUNBUFFERED": "1"}, stdout=log, stderr=log
                )
            self.rays[host].wait()

    def _end_all(self):
        self._ending.set()
        while left := self.processes():
            kill_all(left)
