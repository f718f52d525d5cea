"""The options of `docker run` and `podman run`, sorted by who sees to them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from tidegate.controller.config.recipes.findings import Container
from tidegate.controller.config.recipes.pasting import refuse_typesetting
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import (
    Place,
    Word,
    is_unknown,
    names,
    refuse_gaps,
    shown,
    unknown,
    unset,
    without_unset,
)
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.run_args import is_switch, read_args

Option = tuple[str, str | None]

_TIDEGATES_OWN = names(
    "-d -i -t -a --detach --interactive --tty --attach --detach-keys --sig-proxy --rm --replace --name --restart "
    "--cidfile --network --net --ipc --shm-size -P --publish-all --expose "
    "--ip --ip6 --link --network-alias --mac-address --pod"  # these cannot go with the host's network
)
_ANY_GPUS = re.compile(r"""--gpus "?(count=)?(all|-?\d+)"?(,.*)?|--device nvidia\.com/gpu=all|--runtime nvidia""")


@dataclass
class Run:
    place: Place
    container: Container
    name: str = ""
    entrypoint: list[Word] | None = None
    command: list[Word] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def read_run(program: Word, words: Sequence[Word], scope: Scope) -> Run:
    rest = list(words)
    options = list(_take_options(rest, scope))
    if not rest:
        raise Refusal(f"{program.place}: the command names no image")
    refuse_typesetting(words[: len(words) - len(rest) + 1], program.place)
    runtime = "podman" if PurePath(program).name == "podman" else None
    run = sort_options(Run(program.place, Container(rest[0], runtime)), options, scope)
    run.command = rest[1:]
    return run


def sort_options(run: Run, options: Sequence[Option], scope: Scope) -> Run:
    kept: list[Option] = []
    from_files: dict[str, str] = {}
    dropped = []
    ports = []
    notes = list(run.container.notes)
    for flag, given in options:
        value = given or ""
        if flag in ("-e", "--env"):
            run.env |= _setting(value, scope, run.place)
        elif flag == "--env-file":
            text = scope.findings.read(scope.path(value))
            if text is not None:
                for line in map(str.lstrip, text.splitlines()):
                    if not line.startswith("#"):
                        from_files |= _setting(line, scope, text.place)
                continue
            notes.append(f"{run.place}: {value} is not on this machine; it stays in container.args, for the nodes")
            kept.append((flag, scope.path(value)))
            scope.findings.missing_file = unknown(run.place, f"{shown(value)}, which is not on this machine")
        elif flag in ("-p", "--publish"):
            ports.append(value)
        elif flag == "--entrypoint":
            words = re.findall(r'"([^"]*)"', value) if value.startswith("[") else value.split()
            run.entrypoint = [Word(text, run.place) for text in words]
        elif flag in _TIDEGATES_OWN or _ANY_GPUS.fullmatch(f"{flag} {value}"):
            dropped.append(flag)
        else:
            kept.append((flag, _anchored(flag, value, scope) if given else given))
    run.env = from_files | run.env
    run.name = dict(options).get("--name") or ""
    if run.env.get("NVIDIA_VISIBLE_DEVICES") == "all":
        del run.env["NVIDIA_VISIBLE_DEVICES"]
    remarks = list(run.container.remarks)
    if dropped:
        remarks.append(
            f"{run.place}: Tidegate starts, names and removes the container, and gives it its GPUs, shared memory and "
            f"the host's network, so it has dropped {', '.join(dict.fromkeys(dropped))}"
        )
    run.container = replace(
        run.container,
        options=tuple(kept),
        ports=tuple(ports),
        on_host_network=any(flag in ("--network", "--net") and value == "host" for flag, value in options),
        notes=tuple(notes),
        remarks=tuple(remarks),
    )
    return run


def on_host(path: str, container: Container | None) -> str | None:
    """Return where the host has a file that the command names."""
    if container is None:
        return path
    host_path = read_args(container.words, Path()).on_host(path)
    return str(host_path) if host_path else None


def _take_options(words: list[Word], scope: Scope) -> Iterator[Option]:
    """Take the options off `words`, which leaves the image and its command."""
    while words and (words[0].startswith("-") or (words[1:2] and words[1].startswith("-") and _is_spare(words))):
        word = words.pop(0)
        if not word.startswith("-"):
            scope.findings.note(f"{word.place}: a variable that is not set is taken to add no options")
            continue
        if word == "--":
            return
        flag, equals, value = word.partition("=")
        if not word.startswith("--"):  # such as -itd, or -p8000:8000
            letters = word[1:]
            while len(letters) > 1 and is_switch(f"-{letters[0]}") and letters[1] != "=":
                yield f"-{letters[0]}", None
                letters = letters[1:]
            flag = f"-{letters[:1]}"
            equals = letters[1:]
            value = equals.removeprefix("=")
        if equals and is_switch(flag):
            yield flag if flag in _TIDEGATES_OWN else str(word), None
        elif equals:
            yield flag, value
        elif is_switch(flag) or not words:
            yield flag, None
        else:
            yield flag, words.pop(0)


def _is_spare(words: list[Word]) -> bool:
    """Tell whether the first word is an unset variable before further options of the runtime, and so not the image."""
    return not without_unset(words[0]) and not re.match(r"--(model|host|port|tensor|served)", words[1])


def _setting(text: str, scope: Scope, place: Place) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if is_unknown(name):
        refuse_gaps(name, "a variable's name")
    if not equals:
        passed = scope.text(name) if name in scope.exported or name not in scope.variables else None
        value = unset(place, name) if passed is None else passed
    return {name: value} if without_unset(name) else {}


def _anchored(flag: str, value: str, scope: Scope) -> str:
    """Make a mount's source start from the recipe's folder, wherever the config is kept."""
    if flag in ("-v", "--volume"):
        return re.sub(r"^\.[^:]*(?=:)", lambda source: scope.path(source[0]), value)
    if flag == "--mount":
        return re.sub(r"\b(source|src)=(\.[^,]*)", lambda source: f"{source[1]}={scope.path(source[2])}", value)
    return value
