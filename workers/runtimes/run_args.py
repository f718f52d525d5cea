"""Read the operator's `container.args` as Docker's and Podman's `run` do. Pure."""

import csv
import io
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_SHORT = {
    "a": "attach",
    "c": "cpu-shares",
    "d": "detach",
    "e": "env",
    "h": "hostname",
    "i": "interactive",
    "l": "label",
    "m": "memory",
    "p": "publish",
    "P": "publish-all",
    "q": "quiet",
    "t": "tty",
    "u": "user",
    "v": "volume",
    "w": "workdir",
}
_SWITCH = re.compile(
    r"--(detach|disable-content-trust|env-host|help|http-proxy|init|interactive|no-healthcheck|no-hostname|no-hosts"
    r"|oom-kill-disable|passwd|privileged|publish-all|quiet|read-only(-tmpfs)?|replace|rmi?|rootfs|sig-proxy"
    r"|tls-verify|tty|unsetenv-all|use-api-socket)"
)
_NO_MATTER = "--detach --interactive --tty --attach --rm --sig-proxy --detach-keys --replace --entrypoint --network"
_LEFT_OUT = {
    "--name --cidfile": "each launch has a container of its own, named tidegate-*",
    "--restart": "Tidegate restarts the engine itself",
    "--publish --publish-all --expose": "the container is on the host's network, and serves on `listen`",
    "--pull": "Tidegate pulls no image",
    "--rmi": "a restart needs the image",
}
_ON_HOST_NETWORK = "the ranks and `listen` need the host's network"
_REFUSED = {
    "--pod --pod-id-file --ip --ip6 --link --mac-address --network-alias": _ON_HOST_NETWORK,
    "--rootfs": "set `container.image`",
    "--help": "it starts no container",
}


class Option(NamedTuple):
    flag: str  # the long one
    value: str | None = None

    def __str__(self) -> str:
        return self.flag if self.value is None else f"{self.flag}={self.value}"


class Mount(NamedTuple):
    source: Path | None  # None for a named volume or a tmpfs
    target: PurePosixPath
    read_only: bool = False


@dataclass(frozen=True)
class RunArgs:
    options: tuple[Option, ...]  # those that Tidegate has a use for
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    def values(self, flag: str) -> list[str]:
        return ["true" if value is None else value for given, value in self.options if given == flag]

    def last(self, flag: str) -> str | None:
        return next(reversed(self.values(flag)), None)

    @property
    def variables(self) -> dict[str, str]:
        """Return the variables that `--env` gives a value."""
        return dict(assignment.partition("=")[::2] for assignment in self.values("--env") if "=" in assignment)

    @property
    def mounts(self) -> list[Mount]:
        return list(filter(None, map(_mount, self.options)))

    def mount_over(self, path: str) -> Mount | None:
        """Return the mount in which the container finds that path."""
        over = [mount for mount in self.mounts if PurePosixPath(posixpath.normpath(path)).is_relative_to(mount.target)]
        return max(over, key=lambda mount: len(mount.target.parts), default=None)

    def on_host(self, path: str) -> Path | None:
        mount = self.mount_over(path)
        return mount.source / posixpath.relpath(path, mount.target) if mount and mount.source else None


def read_args(words: Sequence[str], folder: Path) -> RunArgs:
    """Paths on the host start from `folder`."""
    kept = []
    problems = []
    notes = []
    for option in _options(words):
        if problem := _problem(option):
            problems.append(f"container.args: {problem}")
        elif why := _reason(option.flag, _LEFT_OUT):
            notes.append(f"container.args: {option.flag} is left out: {why}")
        elif option.flag not in _NO_MATTER.split():
            kept.append(_anchored(option, folder))
    return RunArgs(tuple(kept), tuple(problems), tuple(dict.fromkeys(notes)))


def is_switch(flag: str) -> bool:
    return bool(_SWITCH.fullmatch(f"--{_SHORT[flag[1:]]}" if flag[1:] in _SHORT else flag))


def fields(text: str) -> list[str]:
    """Split a value such as `type=bind,"source=/a,b"`."""
    return next(csv.reader([text.replace("\n", " ").replace("\r", " ")]), [])


def joined(parts: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(parts)
    return line.getvalue().removesuffix("\r\n")


def _options(words: Sequence[str]) -> Iterator[Option]:
    left = list(reversed(words))
    while left:
        word = left.pop()
        flag, equals, value = word.partition("=")
        if word[:1] == "-" and word[1:2] in _SHORT:
            flag = f"--{_SHORT[word[1]]}"
            equals = word[2:3]
            value = word[2:].removeprefix("=")
            if _SWITCH.fullmatch(flag) and equals not in ("", "="):  # as in -itd
                left.append(f"-{value}")
                equals = ""
        flag = "--network" if flag == "--net" else flag
        if equals:
            yield Option(flag, value)
        elif flag.startswith("--") and not _SWITCH.fullmatch(flag) and left and not re.match(r"-\D", left[-1]):
            yield Option(flag, left.pop())
        else:
            yield Option(flag)


def _problem(option: Option) -> str | None:
    flag, value = option
    if not re.fullmatch(r"--[a-z][a-z0-9-]*", flag):
        return f"{flag!r} is no flag of `run`; give each flag and each value as a word, with no image or command"
    if why := _reason(flag, _REFUSED):
        return f"{flag} cannot work: {why}"
    if value is None and not _SWITCH.fullmatch(flag):
        return f"{flag} needs a value; if it is a switch, write {flag}=true"
    if flag == "--network" and value != "host":
        return f"{option} cannot work: {_ON_HOST_NETWORK}"
    if flag == "--entrypoint" and value:
        return f"{flag} cannot work: Tidegate starts the engine itself; set `python` to the interpreter in the image"
    if flag in ("--volume", "--mount", "--tmpfs") and not _mount(option):
        return f"{option} names no absolute path in the container"
    return None


def _reason(flag: str, reasons: dict[str, str]) -> str | None:
    return next((why for flags, why in reasons.items() if flag in flags.split()), None)


def _anchored(option: Option, folder: Path) -> Option:
    """No shell has seen these words, and the runtime would take `~` for a volume's name."""

    def absolute(path: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 (it leaves an unknown user alone)

    flag, value = option
    if value and flag == "--env-file":
        return Option(flag, absolute(value))
    if value and flag == "--mount":
        relative = r"(?:(?<=^source=)|(?<=^src=))[.~].*"
        return Option(
            flag, joined([re.sub(relative, lambda match: absolute(match[0]), part) for part in fields(value)])
        )
    if value and flag == "--volume" and value[0] in ".~":
        source, target, *modes = value.split(":")
        source = absolute(source)
        if ":" not in source:
            return Option(flag, ":".join([source, target, *modes]))
        parts = ["type=bind", f"source={source}", f"target={target}"]  # only --mount can name such a folder
        if "ro" in ",".join(modes).split(","):
            parts.append("readonly")
        return Option("--mount", joined(parts))
    return option


def _mount(option: Option) -> Mount | None:
    flag = option.flag
    value = option.value or ""
    source = target = ""
    if flag == "--volume":
        source, target = value.split(":")[:2] if ":" in value else ("", value)
    elif flag == "--tmpfs":
        target = value.partition(":")[0]
    elif flag == "--mount":
        named = dict(field.partition("=")[::2] for field in fields(value))
        source = named.get("source") or named.get("src", "")
        target = named.get("target") or named.get("destination") or named.get("dst") or named.get("dest", "")
    if not target.startswith("/"):
        return None
    return Mount(Path(source) if source.startswith("/") else None, PurePosixPath(posixpath.normpath(target)))
