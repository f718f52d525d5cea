"""Debian's Podman, unpacked under build/, with a store of its own and an image that runs SGLang on the CPU.

No registry is needed. The image is almost empty, and Podman's config mounts the host's libraries and the engine's
environment into every container.
"""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support import debian
from tidegate.workers.engines import ENGINES, environments

UNPACKED = Path(__file__).parents[2] / "build/podman"
LIBRARIES = ("libgpgme11", "libassuan0", "libsubid4", "libdevmapper1.02.1", "libseccomp2", "libglib2.0-0")
IMAGE = "localhost/sglang-cpu:1"
# A `sitecustomize` such as operators' images have: on, unless its variable is 0.
OWN_HOOK = b"""
import os
print("the image's hook is", "off" if os.environ.get("DSV41_PREFILL_EMPTY_CACHE_TOKENS") == "0" else "on", flush=True)
"""

_CONFIG = """
[containers]
volumes = {volumes}
[network]
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{folder}/tmp"
conmon_path = ["{unpacked}/usr/bin/conmon"]
conmon_env_vars = {variables}
[engine.runtimes]
runc = ["{unpacked}/usr/sbin/runc"]
"""
# Podman's own limits are more than a sandbox may grant, and any --ulimit replaces all those of its config.
_LIMITS = '[ "$1" = run ] && shift && set -- run --ulimit=nofile=4096:4096 --ulimit=nproc=4096:4096 "$@"'


def install():
    if not (UNPACKED / "usr/bin/podman").exists():
        debian.unpack(UNPACKED, "podman", "conmon", "runc", *LIBRARIES)


class Podman:
    """One host's Podman, which has `IMAGE`. A process finds it through `path`, and needs no other variable.

    `within` is a command that enters that host's namespaces, if they are not the test's own.
    """

    def __init__(self, within=()):
        assert (UNPACKED / "usr/bin/podman").exists(), "run `make test-setup` first"
        self._within, self.folder = list(within), Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))
        self.bin = self.folder / "bin"
        self.path = f"{self.bin}:{os.environ['PATH']}"
        self.engine_bin = environments.find_python(ENGINES["sglang"], "cpu", None, os.environ).parent
        self._configure()
        self.make_image(IMAGE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("rm", "--all", "--force", "--time=0")
        shutil.rmtree(self.folder, ignore_errors=True)

    def __call__(self, *arguments, given=b""):
        done = subprocess.run([*self._within, self.bin / "podman", *arguments], input=given, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def containers(self):
        """List the containers' names, whether they run or not."""
        return self("ps", "--all", "--format={{.Names}}").split()

    def make_image(self, name, files=None, env=None):
        """`files` has bytes by path. Its entrypoint fails, as one that starts an engine by itself would."""
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            for link in ("bin", "sbin", "lib", "lib64"):
                tar.addfile(_entry(link, type=tarfile.SYMTYPE, linkname=f"usr/{link}"))
            for folder in ("tmp", "root"):
                tar.addfile(_entry(folder, type=tarfile.DIRTYPE, mode=0o1777))
            for path, content in {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n", **(files or {})}.items():
                tar.addfile(_entry(path.lstrip("/"), size=len(content), mode=0o755), io.BytesIO(content))
        variables = {"PATH": f"{self.engine_bin}:/usr/bin", **(env or {})}
        changes = ["ENTRYPOINT /bin/false", *(f"ENV {key}={value}" for key, value in variables.items())]
        flags = [f"--signature-policy={self.folder}/policy.json", *(f"--change={change}" for change in changes)]
        self("import", "--quiet", *flags, "-", name, given=archive.getvalue())
        return name

    def _configure(self):
        folder = self.folder
        variables = {
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
            "LD_LIBRARY_PATH": ":".join(str(path) for path in UNPACKED.glob("**/lib/*-linux-gnu")),
        }
        assignments = [f"{name}={value}" for name, value in variables.items()]
        shared = [f"{path}:{path}:ro" for path in sorted({"/usr", "/etc/alternatives", sys.base_prefix})]
        volumes = json.dumps([*shared, f"{self.engine_bin.parent}:{self.engine_bin.parent}"])  # it keeps its bytecode
        self.bin.mkdir()
        (folder / "containers.conf").write_text(
            _CONFIG.format(folder=folder, unpacked=UNPACKED, volumes=volumes, variables=json.dumps(assignments))
        )
        (folder / "storage.conf").write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
        )
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        self._program("podman", *assignments, UNPACKED / "usr/bin/podman", first=_LIMITS)
        if docker := shutil.which("docker"):  # it is asked first, and must not reach this machine's own daemon
            self._program("docker", f"DOCKER_HOST=unix://{folder}/no-daemon", docker)

    def _program(self, name, *words, first=""):
        (self.bin / name).write_text(f'#!/bin/sh\n{first}\nexec /usr/bin/env {shlex.join(map(str, words))} "$@"\n')
        (self.bin / name).chmod(0o755)


def _entry(name, **attributes):
    entry = tarfile.TarInfo(name)
    for key, value in attributes.items():
        setattr(entry, key, value)
    return entry
