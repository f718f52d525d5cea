"""The `docker` or `podman` command of this node."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tidegate.workers.spec import ContainerSpec, Image, LaunchError

RUNTIMES = ("docker", "podman")
TIMEOUT_S = 30
_CAP_SYS_RESOURCE = 24
_IMAGE_FORMAT = "{{.Id}} {{.Architecture}}{{range .RootFS.Layers}} {{.}}{{end}}\n{{json .Config.Env}}"


@dataclass(frozen=True)
class Client:
    program: str
    podman: bool  # also when it goes by Docker's name
    raises_limits: bool  # above the hard limits of this process
    image: Image
    image_env: Mapping[str, str] = field(default_factory=dict, repr=False)

    def removal(self, name: str) -> tuple[str, ...]:
        at_once = ["--time=0"] if self.podman else []
        return (self.program, "rm", "--force", "--volumes", *at_once, name)


def find_client(container: ContainerSpec) -> Client:
    """Take the first runtime that has the image. Nothing is pulled: that is slow, and nodes may get unlike images."""
    wanted = [container.runtime] if container.runtime else RUNTIMES
    reasons = []
    for program in filter(None, map(shutil.which, wanted)):
        try:
            return _client(program, container.image)
        except LaunchError as error:
            reasons.append(str(error))
    reason = "; ".join(reasons) or f"found no {' or '.join(wanted)} on the PATH"
    raise LaunchError(f"container: {reason}")


def remove(removal: Sequence[str]) -> bool:
    """Returns whether the container is gone. The runtime may be removing it already."""
    program = removal[0]
    name = removal[-1]
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            if not _ask(program, "ps", "--all", "--quiet", f"--filter=name={name}"):
                return True
        except LaunchError:  # no daemon; the container has ended with its lifeline
            return True
        try:
            _ask(*removal)
        except LaunchError:
            time.sleep(0.2)
    return False


def _client(program: str, image: str) -> Client:
    podman = "podman" in _ask(program, "--version").lower()
    security = _ask(program, "info", "--format", "{{.Host.Security.Rootless}}" if podman else "{{.SecurityOptions}}")
    try:
        description = _ask(program, "image", "inspect", "--format", _IMAGE_FORMAT, image)
    except LaunchError as error:
        name = Path(program).name
        raise LaunchError(f"{name} has no image {image}; get it with `{name} pull {image}` ({error})") from error
    raises_limits = (security == "false" and _may_raise_limits()) if podman else "rootless" not in security
    identity, _, variables = description.partition("\n")
    image_id, architecture, *layers = identity.split(" ")
    image_env = dict(assignment.partition("=")[::2] for assignment in json.loads(variables) or ())
    inspected = Image(image_id.removeprefix("sha256:"), architecture, tuple(layers))
    return Client(program, podman, raises_limits, inspected, image_env)


def _may_raise_limits() -> bool:
    (capabilities,) = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(int(capabilities, 16) >> _CAP_SYS_RESOURCE & 1)


def _ask(*command: str) -> str:
    shown = f"`{Path(command[0]).name} {command[1]}`"
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"{shown} failed: {error}") from error
    if done.returncode:
        raise LaunchError(f"{shown} failed: {' '.join(done.stderr.split())}")
    return done.stdout.strip()
