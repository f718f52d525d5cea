"""What reading a recipe finds: the engine's launches, and what to tell the operator."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tidegate.controller.config.documents import read_text
from tidegate.controller.config.key_checks import KEY_VARIABLES
from tidegate.controller.config.recipes import keys
from tidegate.controller.config.recipes.text import (
    TRY_RUNNING,
    Place,
    Reference,
    Word,
    references_in,
    replace_references,
    shown,
)
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.secrecy import Secrets

MAX_STEPS = 20_000


@dataclass(frozen=True)
class Container:
    image: str
    runtime: str | None = None
    options: tuple[tuple[str, str | None], ...] = ()  # those for `container.args`
    ports: tuple[str, ...] = ()
    on_host_network: bool = False
    notes: tuple[str, ...] = ()  # worth telling only if the engine runs in it
    remarks: tuple[str, ...] = ()
    root: str | None = None  # where this machine sees its files, if it runs now

    @property
    def words(self) -> list[str]:
        return [word for option in self.options for word in option if word is not None]

    @property
    def folder(self) -> str:
        """Return its working folder, which is `.` where the image decides."""
        return dict(self.options).get("-w") or dict(self.options).get("--workdir") or "."


class Program(NamedTuple):
    place: Place
    name: str


@dataclass(frozen=True)
class Shell:
    name: str  # its $0
    arguments: tuple[str, ...]
    number: int  # tells two shells with the same arguments apart


@dataclass(frozen=True)
class Step:
    """A command that runs in a container, and is not the engine."""

    container: Container
    folder: str
    command: str | dict[str, Any]  # as text, or as a statement of `shell`
    programs: tuple[Program, ...] = ()  # with none, it changes only its shell
    defines: frozenset[str] = frozenset()  # variables and functions
    shell: Shell | None = None
    mount: tuple[str, str] | None = None  # a path of the host that it needs, and where


@dataclass(frozen=True)
class Launch:
    place: Place
    engine: str
    words: tuple[Word, ...]  # after the launcher's name
    env: Mapping[str, str]
    folder: str
    python: str | None = None
    container: Container | None = None
    steps: tuple[Step, ...] = ()  # what has run in that container before it


@dataclass
class Findings:
    path: Path  # the recipe's
    environment: Mapping[str, str]  # of the shell that would run it
    service: str | None = None  # the one that is wanted of a compose file
    choices: list[str] = field(default_factory=list)  # its services, if several start an engine
    launches: list[Launch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # where the config may behave otherwise than the recipe
    remarks: list[str] = field(default_factory=list)  # where it only says the same in another way
    not_run: list[Program] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    converted: dict[str, str] = field(default_factory=dict)  # each flag or variable, with the key that takes it
    ray_nodes: int = 0
    lasting_commands: int = 0  # engines, containers, Ray and endless waits, which no setup may contain
    sleeps: int = 0
    gpus_per_node: int | None = None  # where the format says
    stop: Place | None = None  # where the script first gives up
    unread: str = ""  # the start of a command that cannot be known, and so may be the launch
    unread_variables: str = ""  # a gap for a script that cannot be known, and so may set a key
    missing_file: str = ""  # a gap for one that a test has not found
    names_a_key: bool = False  # whether or not the launch gets it
    in_image: Program | None = None  # the last one that only an image has
    written: dict[str, Word] = field(default_factory=dict)  # by path: the files that the script writes
    altered: dict[str, Place] = field(default_factory=dict)  # by path: where it writes what is not known
    borrowed: dict[str, str] = field(default_factory=dict)  # what was taken from `environment`
    key_variables: set[str] = field(default_factory=lambda: set(KEY_VARIABLES))
    asked_keys: set[str] = field(default_factory=set)  # those of them that were looked for in `environment`
    spelled_secrets: set[str] = field(default_factory=set)  # those that stand in the config as they are
    secrets: Secrets = field(default_factory=Secrets)
    place: Place = field(default_factory=Place)  # how far the reading has come
    spent: int = 0

    @property
    def folder(self) -> Path:
        return self.path.parent

    def starts_elsewhere(self, launch: Launch) -> bool:
        """Tell whether the recipe starts the engine in another folder than Tidegate will."""
        return launch.folder != (launch.container.folder if launch.container else str(self.folder))

    def note(self, text: str) -> None:
        self.notes.append(shown(text))

    def remark(self, text: str) -> None:
        self.remarks.append(shown(text))

    def look_for_secrets(self, text: str) -> None:
        self.key_variables = keys.key_variables_in(text, self.key_variables)
        self.names_a_key |= keys.names_a_key(text)
        self.secrets |= Secrets.in_commands([text])

    def borrow(self, name: str) -> str | None:
        """Return a variable of the shell. A secret is a reference, and an engine's key is one even while unset."""
        text = self.environment.get(name)
        if text is not None:
            self.borrowed[name] = text
        if name in self.key_variables:
            self.asked_keys.add(name)
            return None if text == "" else Reference(name, is_set=text is not None).mark
        return Reference(name, is_set=True).mark if text and keys.is_secret(name, text) else text

    def to_compare(self, text: str) -> str:
        """Return the text with its secrets filled in, for a test. An unset key stays, and so equals nothing."""

        def value_of(reference: Reference) -> str:
            default = None if reference.name in self.key_variables else reference.default
            return self.environment.get(reference.name) or default or reference.mark

        return replace_references(text, value_of)

    def refuse_split_secret(self, text: str, separator: str | None, place: Place) -> None:
        """Refuse a variable that has several keys, since its reference would make one key of them."""
        for reference in references_in(text):
            if len(self.environment.get(reference.name, "").split(separator)) > 1:
                raise Refusal(
                    f"{place}: ${reference.name} has a secret among other words, and a config can refer only to a "
                    "whole variable; give each secret a variable of its own"
                )

    def spend(self, place: Place, steps: int = 1) -> None:
        self.place = place
        self.spent += steps
        if self.spent > MAX_STEPS:
            self.give_up()

    def give_up(self) -> NoReturn:
        """Refuse the recipe. If a finalizer swallows the error, as it may a timer's, the next step raises it again."""
        self.spent = MAX_STEPS
        raise Refusal(
            f"{self.place}: the script is too long to follow, or this takes too long to work out; import only the "
            f"launch, or {TRY_RUNNING}"
        )

    def read(self, path: str) -> Word | None:
        """Read a file that the recipe refers to. Return None if this machine does not have it."""
        if path in self.altered:
            raise Refusal(
                f"{self.altered[path]}: the script changes {shown(path)}, and the launch depends on that file; write "
                f"its final content, or {TRY_RUNNING}"
            )
        if path in self.written:
            return self.written[path]
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return None
        text = read_text(Path(path)).replace("\r\n", "\n")
        self.look_for_secrets(text)
        return Word(text, Place(1, Path(path).name))
