"""What Docker or Podman tells of a container that runs now."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from tidegate.controller.config.recipes.docker import Option
from tidegate.controller.config.recipes.running.processes import mounts_of
from tidegate.controller.errors import TidegateError
from tidegate.workers.runtimes.clients import RUNTIMES, TIMEOUT_S
from tidegate.workers.runtimes.run_args import joined

_LISTS = {
    "CapAdd": "--cap-add",
    "CapDrop": "--cap-drop",
    "SecurityOpt": "--security-opt",
    "GroupAdd": "--group-add",
    "ExtraHosts": "--add-host",
    "Dns": "--dns",
}
_VALUES = {"Memory": "--memory", "CpusetCpus": "--cpuset-cpus", "CpusetMems": "--cpuset-mems"}
_SWITCHES = {"Privileged": "--privileged", "ReadonlyRootfs": "--read-only"}
# What the runtime, its GPU hook or the engine itself writes into any container.
_USUAL_CHANGE = re.compile(
    r"/(tmp|run|dev|proc|sys|var/(tmp|log|cache|run))(/|$)|/etc/(host|resolv|mtab|ld\.so|nvidia|vulkan)|"
    r".*/(__pycache__|\.cache|\.triton|\.nv|\.config|\.tilelang|\.deep_gemm)(/|$)|.*\.(log|pid)$|"
    r".*/(libnvidia-|libcuda|libnvcuvid|nvidia-|firmware/nvidia)[^/]*(/gsp.*)?$"
)


@dataclass(frozen=True)
class RunningContainer:
    runtime: str
    inspected: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.inspected["Name"]).removeprefix("/")

    @property
    def pid(self) -> int:
        return int(self.inspected["State"]["Pid"])

    def is_called(self, name: str) -> bool:
        return name == self.name or (len(name) >= 4 and str(self.inspected["Id"]).startswith(name))

    def image(self) -> str:
        """Return its image's name, or the id if the name has moved on to another image."""
        name = self.inspected["Config"]["Image"]
        tags = self._image().get("RepoTags") or []
        is_the_same = "@" in name or any(
            f"/{tag}".endswith((f"/{name}", f"/{name}:latest")) or name.endswith(f"/{tag}") for tag in tags
        )
        return str(name if is_the_same else self.inspected["Image"])

    def image_env(self) -> dict[str, str]:
        return dict(setting.partition("=")[::2] for setting in self._image()["Config"].get("Env") or [])

    def run(self, *command: str) -> str:
        return _ask(self.runtime, "exec", self.inspected["Id"], *command)

    def changed_files(self) -> list[str]:
        """Return the paths that differ from the image, without those that any container has."""
        paths = {line[2:] for line in _ask(self.runtime, "diff", self.inspected["Id"]).splitlines()}
        mount_points = [os.fsdecode(line.split()[4]) for line in (mounts_of(self.pid) or b"").splitlines()]
        targets = [PurePosixPath(path.replace("\\040", " ")) for path in mount_points]
        folders = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
        leaves = [path for path in sorted(paths - folders - {"/etc"}) if not _USUAL_CHANGE.match(path)]
        return [path for path in leaves if not any(target.is_relative_to(path) for target in targets)]

    def options(self) -> Iterator[Option]:
        """Yield the options of a `run` that would start it again."""
        host = self.inspected["HostConfig"]
        config = self.inspected["Config"]
        for mount in self.inspected["Mounts"]:
            source = mount.get("Name") if mount["Type"] == "volume" else mount.get("Source")
            if mount["Type"] == "tmpfs":
                yield "--tmpfs", mount["Destination"]
            elif ":" in source + mount["Destination"]:
                fields = [f"type={mount['Type']}", f"source={source}", f"target={mount['Destination']}"]
                yield "--mount", joined(fields if mount["RW"] else [*fields, "readonly"])
            else:
                yield "-v", f"{source}:{mount['Destination']}" + ("" if mount["RW"] else ":ro")
        yield from (("--tmpfs", f"{path}:{modes}".rstrip(":")) for path, modes in (host.get("Tmpfs") or {}).items())
        yield from ((flag, None) for key, flag in _SWITCHES.items() if host.get(key))
        yield from ((flag, value) for key, flag in _LISTS.items() for value in host.get(key) or [])
        yield from ((flag, str(host[key])) for key, flag in _VALUES.items() if host.get(key))
        if host.get("NanoCpus"):
            yield "--cpus", f"{host['NanoCpus'] / 1e9:g}"
        for limit in host.get("Ulimits") or []:
            soft, hard = (-1 if limit[key] >> 63 else limit[key] for key in ("Soft", "Hard"))
            yield "--ulimit", f"{limit['Name'].removeprefix('RLIMIT_').lower()}={soft}:{hard}"
        if config.get("User"):
            yield "--user", config["User"]
        yield from self._devices()
        yield "--network", host["NetworkMode"]
        for port, bindings in (self.inspected["NetworkSettings"].get("Ports") or {}).items():
            yield from (("-p", f"{binding['HostIp']}:{binding['HostPort']}:{port}") for binding in bindings or [])

    def _devices(self) -> Iterator[Option]:
        host = self.inspected["HostConfig"]
        for device in host.get("Devices") or []:
            if not re.match("/dev/(nvidia|dri/)", device["PathOnHost"]):  # Podman lists what a GPU's name stands for
                yield "--device", f"{device['PathOnHost']}:{device['PathInContainer']}"
        typed = " ".join(self.inspected["Config"].get("CreateCommand") or [])
        gpus = re.findall(r"nvidia\.com/gpu=(\S+)", typed)
        for request in host.get("DeviceRequests") or []:
            gpus += [gpu.rpartition("=")[2] for gpu in request.get("DeviceIDs") or []]
        if gpus and "all" not in gpus:
            yield "--gpus", f'"device={",".join(gpus)}"'

    def _image(self) -> dict[str, Any]:
        image: dict[str, Any] = json.loads(_ask(self.runtime, "image", "inspect", self.inspected["Image"]))[0]
        return image


def running_containers() -> tuple[list[RunningContainer], list[str]]:
    """Return the containers, and why a runtime that is installed could not be asked."""
    containers = []
    problems = []
    for runtime in filter(shutil.which, RUNTIMES):
        try:
            if ids := _ask(runtime, "ps", "--quiet").split():
                inspected = json.loads(_ask(runtime, "container", "inspect", *ids))
                containers += [RunningContainer(runtime, container) for container in inspected]
        except TidegateError as error:
            problems.append(str(error))
    return containers, problems


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TidegateError(f"`{command[0]} {command[1]}` failed: {error}") from error
    if done.returncode:
        raise TidegateError(
            f"`{command[0]} {command[1]}` failed: {' '.join(done.stderr.decode(errors='replace').split())}"
        )
    return done.stdout.decode(errors="surrogateescape")
