"""Bash's sums. None is a number that cannot be known."""

import operator
import re
from collections.abc import Callable

from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.text import without_unset

OPERATORS: dict[str, Callable[[int, int], int | None]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1) if b else None,
    "%": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1) if b else None,
    "**": lambda a, b: a**b if 0 <= b < 64 else None,
    "<<": lambda a, b: a << b if 0 <= b < 64 else None,
    ">>": lambda a, b: a >> b if 0 <= b < 64 else None,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    "=": lambda _, b: b,
}
_ASSIGNING = {"=": "=", "+=": "+", "-=": "-", "*=": "*", "/=": "/", "++": "+", "--": "-"}


def whole_number(text: str) -> int | None:
    digits = without_unset(text).strip() or "0"
    return int(digits) if re.fullmatch(r"-?[0-9]{1,18}", digits) else None


def calculate(node: Node, scope: Scope, expand: Callable[[Node], str]) -> int | None:
    if "Parts" in node:
        text = expand(node)
        if text.isidentifier():
            text = scope.text(text) or ""
        return whole_number(text)
    sign = str(node.get("Op", ""))
    left = calculate(node["X"], scope, expand)
    if not sign or (left is None and sign != "="):
        return left
    if sign == "?":
        return calculate(node["Y"]["X" if left else "Y"], scope, expand)
    if "Y" not in node and sign not in _ASSIGNING:
        return {"-": -(left or 0), "+": left, "!": int(not left)}.get(sign)
    right = calculate(node["Y"], scope, expand) if "Y" in node else 1
    function = OPERATORS.get(_ASSIGNING.get(sign, sign))
    result = function(left or 0, right) if function and right is not None else None
    if result is None or abs(result) >> 63:
        return None
    if sign in _ASSIGNING:
        scope.assign(expand(node["X"]), {"0": str(result)})
    return left if node.get("Post") else int(result)
