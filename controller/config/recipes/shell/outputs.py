"""The few commands whose output is known without running them."""

import os
from collections.abc import Sequence

from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import gap_in


def known_output(words: Sequence[str], given: str | None, scope: Scope) -> str | None:
    """`given` is the command's standard input."""
    if any(gap_in(word, "") for word in words):
        return None
    match [word for word in words if word != "--"]:
        case ["cd", _]:
            return ""
        case ["cat"]:
            return given
        case ["pwd"] | ["pwd", "-P" | "-L"]:
            return scope.folder
        case ["dirname", path]:
            return os.path.dirname(path.rstrip("/")) or "."  # noqa: PTH120
        case ["basename", path]:
            return os.path.basename(path.rstrip("/"))  # noqa: PTH119
        case ["realpath", path] | ["readlink", "-f", path] if scope.is_here:
            return os.path.realpath(scope.path(path))
        case ["id", "-u" | "-g" as which] if scope.is_here:
            return str(os.getuid() if which == "-u" else os.getgid())
        case ["seq", *ends] if len(ends) in (1, 2) and all(end.isdecimal() and len(end) < 4 for end in ends):
            first = int(ends[0]) if len(ends) == 2 else 1
            return "\n".join(map(str, range(first, int(ends[-1]) + 1)))
    return None
