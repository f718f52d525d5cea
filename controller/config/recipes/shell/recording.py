"""Keep the statements that a container's shell runs before the engine, as they were typed."""

import contextlib
from collections.abc import Iterator

from tidegate.controller.config.recipes.findings import Program, Shell, Step
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.shell.words import Expander
from tidegate.controller.config.recipes.text import names, shown

PROBES = names("grep command which type hash pgrep nvidia-smi lspci ping curl nc getent")
FOLDER = "PWD"  # what `cd` defines
ANYTHING = "*"  # what `source` defines


@contextlib.contextmanager
def recorded(statement: Node, expand: Expander, shell: Shell) -> Iterator[None]:
    """Replace the steps inside a statement with the statement itself, unless it contains a command that lasts.

    So its pipes, conditions and patterns are left to the container's shell, which can see the image's files.
    """
    scope = expand.scope
    findings = scope.findings
    first_step = len(findings.steps)
    lasting_commands = findings.lasting_commands
    sleeps = findings.sleeps
    before = scope.copy() if scope.container else scope
    yield
    if findings.lasting_commands != lasting_commands:
        return
    if not findings.launches:  # after a launch, a script writes its logs and process ids
        for path in _written_paths(statement, expand):
            scope.pass_over(Program(expand.place(statement), f"the write to {shown(path)}"), "")
    is_as_typed = "End" in statement
    if scope.container is None or not is_as_typed:
        return
    inner_steps = findings.steps[first_step:]
    del findings.steps[first_step:]
    programs = tuple(program for step in inner_steps for program in step.programs)
    if findings.sleeps > sleeps and all(program.name in PROBES for program in programs):
        programs = ()  # it only waits
    defines = _changes(before, scope)
    if _first_word(statement) in ("source", "."):
        defines.add(ANYTHING)
    if programs or defines:
        findings.steps.append(Step(scope.container, before.folder, statement, programs, frozenset(defines), shell))


def is_conditional(statement: Node) -> bool:
    """Tell whether the statement is like `[ -f x ] && patch`, which fails when it has nothing to do."""
    if statement.get("Cmd", {}).get("Op") != "&&":
        return False
    while statement.get("Cmd", {}).get("Op") == "&&":
        statement = statement["Cmd"]["X"]
    is_a_test = statement.get("Cmd", {}).get("Type") in ("TestClause", "ArithmCmd")
    return is_a_test or _first_word(statement) in ("[", "test", "grep", "command", "which")


def _first_word(statement: Node) -> str:
    return str(statement.get("Cmd", {}).get("Args", [{}])[0].get("Parts", [{}])[0].get("Value", ""))


def _written_paths(statement: Node, expand: Expander) -> list[str]:
    writes = [entry for entry in statement.get("Redirs", []) if entry["Op"] in (">", ">>", ">|") and "N" not in entry]
    paths = [expand.text(entry["Word"]) for entry in writes]
    return [path for path in paths if not path.startswith("/dev/")]


def _changes(before: Scope, after: Scope) -> set[str]:
    changes = {name for name, value in after.variables.items() if before.variables.get(name) is not value}
    changes |= {name for name, body in after.functions.items() if before.functions.get(name) is not body}
    if before.folder != after.folder:
        changes.add(FOLDER)
    return changes
