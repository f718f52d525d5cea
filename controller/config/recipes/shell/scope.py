"""What a shell knows at one point of a script."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from tidegate.controller.config.recipes import keys
from tidegate.controller.config.recipes.findings import Container, Findings, Program, Step
from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.text import Place, Reference, gap_in, references_in, unknown

ALWAYS_SET = ("PATH", "LD_LIBRARY_PATH", "HOME")
Value = dict[str, str]  # by index; a plain variable has only "0". Never changed in place


@dataclass
class Scope:
    findings: Findings
    folder: str
    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: list[str] = field(default_factory=list)
    functions: dict[str, tuple[Node, Place]] = field(default_factory=dict)
    exports_all: bool = False
    failures: int = 0  # how often the script would have given up
    python: str | None = None  # of the active virtual environment
    container: Container | None = None
    host: str | None = None  # another one than this

    @property
    def is_here(self) -> bool:
        return self.container is None and self.host is None

    def value(self, name: str) -> Value:
        if name in ("@", "*"):
            return {str(index): word for index, word in enumerate(self.arguments)}
        if name == "#":
            return {"0": str(len(self.arguments))}
        if name.isdecimal() and name != "0":
            return {"0": self.arguments[int(name) - 1]} if int(name) <= len(self.arguments) else {}
        if name in self.variables:
            return self.variables[name]
        if name in ("0", "BASH_SOURCE", "PWD"):
            return {"0": self.folder if name == "PWD" else str(self.findings.path)}
        if name == "UID":
            return {"0": str(os.getuid())}
        is_a_hosts_key = self.container is None and name in self.findings.key_variables
        text = self.findings.borrow(name) if self.is_here or is_a_hosts_key else None
        return {} if text is None else {"0": text}

    def text(self, name: str) -> str | None:
        return self.value(name).get("0")

    def secret_or_default(self, name: str, default_of: Callable[[], str]) -> str | None:
        """Return `${name:-default}` as a reference, or None if the variable is no secret of the shell."""
        text = self.text(name)
        references = references_in(text or "")
        if text is None and self.is_here and name not in self.variables and keys.has_secret_name(name):
            reference = Reference(name)
        elif references and references[0].mark == text:
            reference = references[0]
        else:
            return None
        default = default_of()
        if references_in(default):
            return text if reference.is_set else default
        can_be_spelled = default and not gap_in(default, "") and "}" not in default and "${" not in default
        if reference.default is None and can_be_spelled and (text or keys.is_secret(name, default)):
            return dataclasses.replace(reference, default=default).mark
        return text

    def pass_over(self, program: Program, command: str) -> None:
        """Record a command that is not followed. In a container it may become part of the setup."""
        self.findings.not_run.append(program)
        if self.container:
            self.findings.steps.append(Step(self.container, self.folder, command, (program,)))

    def assign(self, name: str, value: Value, export: bool = False) -> None:
        self.variables[name] = value
        if export or self.exports_all or (self.is_here and name in self.findings.environment):
            self.exported.add(name)

    @property
    def env(self) -> dict[str, str]:
        """Return the variables that the recipe itself exports."""
        return {name: value["0"] for name, value in self.variables.items() if name in self.exported and "0" in value}

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, name))  # noqa: PTH118

    def copy(self) -> "Scope":
        return dataclasses.replace(
            self, variables=dict(self.variables), exported=set(self.exported), functions=dict(self.functions)
        )

    def child(self, arguments: list[str]) -> "Scope":
        """Return the scope of another shell that this one starts."""
        variables = {
            name: value for name, value in self.variables.items() if name in self.exported or name in ALWAYS_SET
        }
        return dataclasses.replace(self.copy(), variables=variables, arguments=arguments, exports_all=False)

    def join(self, outcomes: list["Scope"], place: Place) -> None:
        """Go on after one of several branches. What they disagree on is unknown."""
        gap = unknown(place, "a condition that only running the script can decide")
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome.variables):
            first, *others = (outcome.value(name) for outcome in outcomes)
            self.variables[name] = first if all(other == first for other in others) else {"0": gap}
        for outcome in outcomes:
            self.exported |= outcome.exported
            self.functions |= outcome.functions
            self.python = outcome.python or self.python
