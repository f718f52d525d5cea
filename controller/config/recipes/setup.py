"""From what runs in a container before the engine to `container.setup`."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from tidegate.controller.config.recipes.findings import Container, Findings, Launch, Program, Step
from tidegate.controller.config.recipes.shell.recording import ANYTHING, FOLDER, is_conditional
from tidegate.controller.config.recipes.shell.syntax import nodes_in, printed
from tidegate.controller.config.recipes.text import Place, Reference, gap_in, known, replace_references
from tidegate.controller.errors import Refusal

_MOUNTED_AT = "/mnt/setup"
_MODS_AT = "/workspace/mods"  # the Sparks' launchers put a mod there, and flags may name it
_FOLDERS_UP = 3  # from a recipe to the root of its repository
_ASKS_ITS_SHELL = re.compile(r"\$\{?[0-9@*#](?![A-Za-z_])|BASH_SOURCE")


def add_mod(name: str, container: Container, place: Place, findings: Findings) -> None:
    """Run a mod as its launcher does: in a copy of its folder, and with the engine's folder in WORKSPACE_DIR."""
    relative = re.sub("^@[^/]*/", "", known(name, "a mod")).removeprefix("mods/")
    folders = [findings.folder, *findings.folder.parents][: _FOLDERS_UP + 1]
    paths = [os.path.normpath(folder / inner / relative) for folder in folders for inner in ("mods", "")]
    ends = "" if relative.endswith(".zip") else "/run.sh"
    source = next((path for path in paths if os.path.isfile(path + ends)), None)  # noqa: PTH113
    if source is None:
        raise Refusal(f"{place}: the mod {name} is missing, and the engine needs it; put it at {paths[0]}{ends}")
    mounted = _mount_point(source, findings)
    copy = shlex.quote(f"{_MODS_AT}/{Path(source).name.removesuffix('.zip')}")
    unpack = f"cp -r {shlex.quote(mounted + '/.')}" if ends else f"python3 -m zipfile -e {shlex.quote(mounted)}"
    command = f'mkdir -p {copy} && {unpack} {copy} && export WORKSPACE_DIR="$PWD" && cd {copy} && bash run.sh'
    findings.steps.append(Step(container, container.folder, command, (Program(place, name),), mount=(source, mounted)))


def add_copy(source: str, target: str, container: Container, place: Place, findings: Findings) -> None:
    """Copy a path of the host into each new container, as `docker cp` does."""
    path = os.path.normpath(known(source, "what is copied"))
    if not os.path.exists(path):  # noqa: PTH110
        raise Refusal(f"{place}: {path} is missing, and is to be copied into the container")
    mounted = _mount_point(path, findings)
    parent = target if target.endswith("/") else str(PurePath(target).parent)
    copy = ["cp", "-r", f"{mounted}/." if source.endswith("/.") else mounted, target]
    command = f"mkdir -p {shlex.quote(parent)} && {shlex.join(copy)}"
    findings.steps.append(Step(container, container.folder, command, (Program(place, "cp"),), mount=(path, mounted)))


def mounts_of(launch: Launch) -> list[str]:
    mounts = dict.fromkeys(step.mount for step in launch.steps if step.mount)
    return [word for source, target in mounts for word in ("-v", f"{source}:{target}:ro")]


def commands_of(launch: Launch) -> list[str]:
    """Return a command for each step. Steps that share their shell's variables are one command."""
    commands: list[str] = []
    for _, group in itertools.groupby(launch.steps, key=lambda step: step.shell):
        steps = _needed(list(group), with_folders=False)
        if any(not step.programs or step.defines - {FOLDER} for step in steps[:-1]):
            steps = _needed([step for step in launch.steps if step.shell == steps[0].shell], with_folders=True)
            commands.append(_in_place("\n".join(["set -e", *map(_text, steps)]), steps[0]))
        else:
            commands += [_in_place(_text(step), step) for step in steps]
    return [_without_secrets(command, launch) for command in commands]


def _mount_point(source: str, findings: Findings) -> str:
    """Return a path with the same last name, which `cp` keeps, and which no other source has."""
    mounts = dict(step.mount for step in findings.steps if step.mount)
    paths = (f"{_MOUNTED_AT}{number or ''}/{PurePath(source).name}" for number in itertools.count())
    return mounts.get(source) or next(path for path in paths if path not in mounts.values())


def _needed(steps: Sequence[Step], with_folders: bool) -> list[Step]:
    """Return the steps that run a program, and those that define what a later one needs."""
    needed: list[Step] = []
    wanted: set[str] = set()
    for step in reversed(steps):
        if step.programs or step.defines & wanted:
            needed.append(step)
            wanted |= {ANYTHING, *_names_in(step)}
            if with_folders or gap_in(step.folder, ""):
                wanted.add(FOLDER)
    return needed[::-1]


def _names_in(step: Step) -> Iterator[str]:
    for node in nodes_in(step.command):
        text = node.get("Value")
        if isinstance(text, str):
            yield from re.findall(r"\w+", text)
            yield text


def _text(step: Step) -> str:
    if isinstance(step.command, str):
        return step.command
    if is_conditional(step.command):
        pair = step.command["Cmd"]
        return f"if {printed(pair['X'])}; then\n{printed(pair['Y'])}\nfi"
    return re.sub(r"^local ", "declare ", printed(step.command))


def _in_place(command: str, step: Step) -> str:
    """Give the command the folder, the name and the arguments that its shell had."""
    if step.shell and _ASKS_ITS_SHELL.search(command):
        script = re.sub(r"\$\{BASH_SOURCE(\[0\])?\}|\$BASH_SOURCE\b", "${0}", command)
        command = shlex.join(["bash", "-c", script, step.shell.name, *step.shell.arguments])
    return command if step.folder == step.container.folder else f"cd {shlex.quote(step.folder)} && {command}"


def _without_secrets(command: str, launch: Launch) -> str:
    """Take each secret from the engine's variable that has it, since the setup has those too."""

    def from_variable(reference: Reference) -> str:
        name = next((name for name, text in launch.env.items() if text == reference.mark), None)
        return f"${{{name}}}" if name and "'" not in command else reference.mark

    return known(replace_references(command, from_variable), "a command before the engine")
