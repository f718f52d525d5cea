"""What reading a recipe finds: the engine's launches, and what to tell the operator."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tidegate.controller.config.documents import read_text
from tidegate.controller.config.recipes.text import Place, Word, shown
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

    @property
    def words(self) -> list[str]:
        return [word for option in self.options for word in option if word is not None]


@dataclass(frozen=True)
class Launch:
    place: Place
    engine: str
    words: tuple[Word, ...]  # after the launcher's name
    env: Mapping[str, str]
    folder: str
    python: str | None = None
    container: Container | None = None


@dataclass
class Findings:
    folder: Path  # the recipe's
    environment: Mapping[str, str]  # of the shell that would run it
    launches: list[Launch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    set_up: dict[Place, str] = field(default_factory=dict)  # the other programs that it runs
    converted: dict[str, str] = field(default_factory=dict)  # each flag or variable, with the key that takes it
    ray_nodes: int = 0
    gpus_per_node: int | None = None  # where the format says
    stop: Place | None = None  # where the script first gives up
    unread: str = ""  # the start of a command that cannot be known, and so may be the launch
    written: dict[str, Word] = field(default_factory=dict)  # by path: the files that the script writes
    borrowed: dict[str, str] = field(default_factory=dict)  # what was taken from `environment`
    secrets: Secrets = field(default_factory=Secrets)
    steps: int = 0

    def note(self, text: str) -> None:
        self.notes.append(shown(text))

    def borrow(self, name: str) -> str | None:
        if name in self.environment:
            self.borrowed[name] = self.environment[name]
        return self.environment.get(name)

    def spend(self, place: Place, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise Refusal(f"{place}: the script is too long to follow, or never ends")

    def read(self, path: str) -> Word | None:
        """A file that the recipe refers to. None if this machine does not have it."""
        if path in self.written:
            return self.written[path]
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return None
        return Word(read_text(Path(path)).replace("\r\n", "\n"), Place(1, Path(path).name))
