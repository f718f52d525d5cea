"""Follow a script's statements. A status of None is one that only running a command would give."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tidegate.controller.config.recipes.findings import Shell
from tidegate.controller.config.recipes.pasting import refuse_foreign_assignment
from tidegate.controller.config.recipes.shell import builtins, conditions
from tidegate.controller.config.recipes.shell.builtins import Jump
from tidegate.controller.config.recipes.shell.outputs import known_output
from tidegate.controller.config.recipes.shell.recording import PROBES, recorded
from tidegate.controller.config.recipes.shell.redirections import input_of, record_writes, refuse_placeholders
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.shell.syntax import Node, nodes_in, parse
from tidegate.controller.config.recipes.shell.words import Expander
from tidegate.controller.config.recipes.text import Place, Word, is_unknown, shown, unknown, without_unset

Runner = Callable[[Sequence[Word], Scope, Word | None], None]  # a program's words, its scope and its standard input

_MAX_PASSES = 128  # a longer loop waits for something, and what it still changes is unknown
_FEW_ITEMS = 8  # a loop over no more than these is followed to its end, even if it sleeps


def follow(script: Word, scope: Scope, runner: Runner) -> None:
    statements = parse(script, scope.findings)
    identity = Shell(scope.text("0") or "bash", tuple(scope.arguments), scope.findings.spent)
    with contextlib.suppress(Jump):
        _Shell(scope, script.place, runner, identity).all(statements)


@dataclass(frozen=True)
class _Shell:
    scope: Scope
    start: Place
    runner: Runner
    identity: Shell
    asking: bool = False  # for a status; otherwise a program is taken to succeed
    output: list[str] | None = None  # inside `$( )`

    @property
    def expand(self) -> Expander:
        return Expander(self.scope, self.start, self._output_of)

    def all(self, statements: list[Node]) -> bool | None:
        status: bool | None = True
        for statement in statements:
            status = self._statement(statement)
        return status

    def _ask(self, statements: list[Node]) -> bool | None:
        return replace(self, asking=True).all(statements)

    def _apart(self, statements: list[Node], piped: Word | None = None) -> bool | None:
        shell = replace(self, scope=self.scope.copy())
        status = None
        with contextlib.suppress(Jump):
            for statement in statements:
                status = shell._statement(statement, piped)
        return status

    def _one_of(self, branches: list[list[Node]], place: Place) -> None:
        outcomes = []
        jump = None
        stop = self.scope.findings.stop
        steps = self.scope.findings.steps
        steps_of_branches = []
        for branch in branches:
            first_step = len(steps)
            shell = replace(self, scope=self.scope.copy())
            try:
                shell.all(branch)
                outcomes.append(shell.scope)
                steps_of_branches += steps[first_step:]
            except Jump as error:
                jump = error
            del steps[first_step:]  # a launch in another branch does not come after them
        steps += steps_of_branches
        if jump and not outcomes:
            raise jump
        if sound := [outcome for outcome in outcomes if outcome.failures == self.scope.failures]:
            self.scope.findings.stop = stop
        self.scope.join(sound or outcomes, place)

    def _output_of(self, statements: list[Node], place: Place) -> str:
        output: list[str] = []
        replace(self, output=output, asking=False)._apart(statements)
        if statements and not output:
            return unknown(place, "a command's output, and Tidegate runs nothing")
        return "".join(output).rstrip("\n")

    def _statement(self, statement: Node, piped: Word | None = None) -> bool | None:
        place = self.expand.place(statement)
        self.scope.findings.spend(place)
        node = statement.get("Cmd", {"Type": "Block"})
        with recorded(statement, self.expand, self.identity):
            if node["Type"] == "CallExpr":
                refuse_placeholders(statement.get("Redirs", []), self.expand)
                status = self._call(node, statement.get("Redirs", []), piped)
            else:
                status = self._compound(node, place)
        return conditions.negated(status) if statement.get("Negated") else status

    def _compound(self, node: Node, place: Place) -> bool | None:
        match node["Type"]:
            case "Block":
                return self.all(node.get("Stmts", []))
            case "Subshell":
                return self._apart(node.get("Stmts", []))
            case "TimeClause" if "Stmt" in node:
                return self._statement(node["Stmt"])
            case "BinaryCmd":
                return self._pair(node, place)
            case "TestClause":
                return conditions.double_brackets(node["X"], self.expand)
            case "ArithmCmd" if "X" in node:
                return self._is_nonzero(node["X"])
            case "LetClause":
                for expression in node["Exprs"]:
                    self.expand.number(expression)
            case "DeclClause":
                builtins.declare(node, self.expand)
            case "FuncDecl":
                self.scope.functions[node["Name"]["Value"]] = (node["Body"], self.start)
            case "IfClause":
                return self._if(node, place)
            case "CaseClause":
                self._case(node, place)
            case "ForClause" | "WhileClause":
                self._loop(node, place)
        return True

    def _is_nonzero(self, expression: Node) -> bool | None:
        number = self.expand.number(expression)
        return None if number is None else number != 0

    def _pair(self, node: Node, place: Place) -> bool | None:
        if node["Op"] not in ("&&", "||"):
            self._apart([node["X"]])
            return self._apart([node["Y"]], input_of(node["X"].get("Redirs", []), self.expand))
        decisive = node["Op"] == "||"
        status = self._ask([node["X"]]) if decisive else self._statement(node["X"])
        if status is None:
            self._one_of([[node["Y"]], []], place)
        return status if status in (None, decisive) else self._statement(node["Y"])

    def _if(self, node: Node, place: Place) -> bool | None:
        otherwise = []
        if "Else" in node:
            otherwise = [{"Cmd": {**node["Else"], "Type": "IfClause"}, "Pos": node["Else"]["Pos"]}]
        status = self._ask(node.get("Cond", []))
        if status is None:
            self._one_of([node.get("Then", []), otherwise], place)
            return None
        return self.all(node.get("Then", []) if status else otherwise)

    def _case(self, node: Node, place: Place) -> None:
        text = self.expand.text(node["Word"])
        items = node.get("Items", [])
        if is_unknown(text) or (text and not without_unset(text)):  # such as `$1`, for `start` or `stop`
            self._one_of([item.get("Stmts", []) for item in items] or [[]], place)
            return
        falls_through = False
        for index, item in enumerate(items):
            answers = (conditions.matches(text, pattern, self.expand) for pattern in item["Patterns"])
            is_chosen = falls_through or conditions.combined(True, *answers)
            if is_chosen is None:
                others = {"Cmd": node | {"Items": items[index + 1 :]}, "Pos": item["Pos"]}
                self._one_of([item.get("Stmts", []), [others]], place)
                return
            if is_chosen:
                self.all(item.get("Stmts", []))
                if item["Op"] == ";;":
                    return
                falls_through = item["Op"] == ";&"

    def _loop(self, node: Node, place: Place) -> None:
        loop = node.get("Loop", {})
        items = self.expand.words(loop.get("Items", [])) if "InPos" in loop else self.scope.arguments
        remaining = list(items)
        findings = self.scope.findings
        may_be_a_wait = "Name" not in loop or len(items) > _FEW_ITEMS
        idle_passes = 0
        status: bool | None
        if "Init" in loop:
            self.expand.number(loop["Init"])
        for _ in range(_MAX_PASSES):
            findings.spend(place)
            before = self.scope.copy()
            sleeps = findings.sleeps
            lasting_commands = findings.lasting_commands
            if "Name" in loop:
                status = bool(remaining)
                if remaining:
                    self.scope.assign(loop["Name"]["Value"], {"0": remaining.pop(0)})
            elif loop:
                status = self._is_nonzero(loop["Cond"]) if "Cond" in loop else None
            else:
                status = conditions.negated(self._ask(node["Cond"])) if node.get("Until") else self._ask(node["Cond"])
            if status is False:
                return
            try:
                if status is None:
                    self._one_of([node.get("Do", []), []], place)
                else:
                    self.all(node.get("Do", []))
            except Jump as jump:
                if jump.kind == "break":
                    return
                if jump.kind != "continue":
                    raise
            if "Post" in loop:
                self.expand.number(loop["Post"])
            is_as_before = (before.variables, before.arguments) == (self.scope.variables, self.scope.arguments)
            if status is None or (not loop and (is_as_before or _is_endless(node))):
                return
            has_only_waited = findings.sleeps > sleeps and findings.lasting_commands == lasting_commands
            idle_passes = idle_passes + 1 if has_only_waited and before.arguments == self.scope.arguments else 0
            if may_be_a_wait and idle_passes == 2:
                break
        self.scope.join([before, self.scope.copy()], place)

    def _call(self, node: Node, redirections: list[Node], piped: Word | None) -> bool | None:
        words = self.expand.words(node.get("Args", []))
        given = input_of(redirections, self.expand)
        if given is None:
            given = piped
        refuse_foreign_assignment(words)
        while words and not without_unset(words[0]):  # such as $SUDO
            del words[0]
        callee = replace(self, scope=self.scope.copy()) if words and "Assigns" in node else self
        for assignment in node.get("Assigns", []):
            builtins.assign(assignment, callee.expand, export=bool(words))
        if not words:
            return None if self.asking else True
        name = words[0]
        place = name.place
        if name in self.scope.functions:
            return callee._function(words)
        record_writes(words, redirections, given, self.expand)
        if self.output is not None and name not in ("[", "test", "true", ":", "exit"):
            text = known_output(words, given, self.scope)
            cause = f"the output of `{shown(name)}`, and Tidegate runs nothing"
            self.output.append(unknown(place, cause) if text is None else text)
        if name in ("source", ".", "eval"):
            with contextlib.nullcontext() if name == "eval" else contextlib.suppress(builtins.Return):
                if script := builtins.included(words, self.scope, may_fail=self.asking):
                    replace(callee, start=script.place).all(parse(script, self.scope.findings))
            return True
        if name in builtins.NAMES:
            return builtins.run(words, self.scope)
        if name == "printf" and "-v" in words[1:2] and words[2:]:
            self.scope.assign(words[2], {"0": unknown(place, "what `printf` writes")})
        if name in ("read", "mapfile", "readarray"):
            builtins.read(words, self.scope, given, callee.scope.text("IFS"))
            return None
        if self.output is None or name in ("docker", "podman", "sudo"):  # as in ID=$(docker run -d ...)
            self.runner(words, callee.scope.copy(), given)
        if name == "exec" and words[1:]:
            raise Jump("exit")
        return None if self.asking or name in PROBES else True

    def _function(self, words: list[Word]) -> bool | None:
        scope = self.scope
        body, start = scope.functions[words[0]]
        arguments = scope.arguments
        before = dict(scope.variables)
        scope.arguments = list(words[1:])
        try:
            return replace(self, start=start)._statement(body)
        except builtins.Return as jump:
            return None if self.asking else jump.status
        finally:
            scope.arguments = arguments
            for name in _locals(body):
                scope.variables.pop(name, None)
                if name in before:
                    scope.variables[name] = before[name]


def _is_endless(loop: Node) -> bool:
    """Tell whether the loop is one that waits for something, or starts a server again."""
    words = loop["Cond"][-1].get("Cmd", {}).get("Args", [{}])
    return words[0].get("Parts", [{}])[0].get("Value") in ("true", ":")


def _locals(body: Node) -> set[str]:
    declarations = (node for node in nodes_in(body) if node.get("Variant", {}).get("Value") == "local")
    return {
        argument["Name"]["Value"] for node in declarations for argument in node.get("Args", []) if "Name" in argument
    }
