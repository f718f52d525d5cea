"""Bash's syntax tree, from shfmt."""

import functools
import importlib.metadata
import json
import re
import resource
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.text import Word
from tidegate.controller.errors import Refusal, TidegateError

Node = dict[str, Any]  # as mvdan.cc/sh/v3/syntax defines them; a field that is empty is left out

MAX_SCRIPT_CHARS = 256 << 10
_PARSE_STEPS = 100
_PARSE_CPU_S = 2
_AFTER_BACKSLASH = re.compile(r"(?m)(?<=[ \t]\\)[ \t]+(#.*)?$")
_INTERRUPTION = re.compile(r"(?<=\\\n)(?:[ \t]*(?:#.*)?\n)+(?=[ \t]*-)")
_COMMENTS_BACKSLASH = re.compile(r"(?m)(?<!\\\n)^([ \t]*#.*)\\$")  # shfmt would join the next line to it


def parse(script: Word, findings: Findings) -> list[Node]:
    if len(script) > MAX_SCRIPT_CHARS:
        raise Refusal(f"{script.place}: the script is longer than the limit of {MAX_SCRIPT_CHARS:,} characters")
    findings.spend(script.place, _PARSE_STEPS)
    done = _run_shfmt("--to-json", f"{_mended(script, findings)}\n")
    if done.returncode:
        error = re.match(r"(\d+):\d+: (.*)", done.stderr.decode(errors="replace"))
        line, problem = (int(error[1]), error[2]) if error else (1, "it is nested too deeply, or too long")
        raise Refusal(f"{script.place + (line - 1)}: this is not a shell command: {problem}")
    statements: list[Node] = json.loads(done.stdout).get("Stmts", [])
    return statements


def printed(statement: Node) -> str:
    """Return the statement as text that a shell runs."""
    done = _run_shfmt("--from-json", json.dumps({"Type": "File", "Stmts": [{**statement, "Comments": []}]}))
    if done.returncode:
        raise TidegateError(f"cannot print a statement of the script: {done.stderr.decode(errors='replace')}")
    return done.stdout.decode().strip()


def nodes_in(tree: object) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from nodes_in(branch)


def _run_shfmt(direction: str, text: str) -> subprocess.CompletedProcess[bytes]:
    command = [_shfmt(), direction, "-ln=bash"]
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as shfmt:
            resource.prlimit(shfmt.pid, resource.RLIMIT_CPU, (_PARSE_CPU_S, _PARSE_CPU_S))  # deep nesting is quadratic
            output, errors = shfmt.communicate(text.encode(errors="replace"))
        return subprocess.CompletedProcess(command, shfmt.returncode, output, errors)
    except OSError as error:
        raise TidegateError(f"cannot parse the script: {error}") from error


def _mended(script: Word, findings: Findings) -> str:
    """Undo what pasting does to a command. Every line keeps its number."""

    def joined(match: re.Match[str]) -> str:
        place = script.place + match.string.count("\n", 0, match.start())
        findings.note(f"{place}: a shell would end the command here; the lines after it are read as part of it")
        return "\\\n" * match[0].count("\n")

    text = _AFTER_BACKSLASH.sub(joined, script)
    return _COMMENTS_BACKSLASH.sub(r"\1", _INTERRUPTION.sub(joined, text))


@functools.cache
def _shfmt() -> str:
    package = importlib.metadata.distribution("shfmt-py")
    installed = [str(file) for file in package.files or () if file.name == "shfmt"]
    paths = ["bin/shfmt", *installed]  # first as `pack` lays it out
    return next(filter(None, (shutil.which(str(package.locate_file(path))) for path in paths)), "shfmt")
