"""`[ ]` and `[[ ]]`. None is an answer that only running the script would give."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Sequence

from tidegate.controller.config.recipes.shell.arithmetic import OPERATORS, whole_number
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.shell.words import Expander
from tidegate.controller.config.recipes.text import Place, is_unknown, shown, unknown, without_unset

_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(("-e", "-r", "-s", "-x", "-c"), os.path.exists),
    "-f": os.path.isfile,
    "-d": os.path.isdir,
}


def negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def combined(decisive: bool, *answers: bool | None) -> bool | None:
    """`decisive` is True for an "or", and False for an "and"."""
    if decisive in answers:
        return decisive
    return None if None in answers else not decisive


def single_brackets(typed: Sequence[str], scope: Scope, place: Place) -> bool | None:
    words = [without_unset(scope.findings.to_compare(word)) for word in typed]
    for joint in ("-o", "-a"):
        if joint in words[1:-1]:
            sides = words[: words.index(joint)], words[words.index(joint) + 1 :]
            return combined(joint == "-o", *(single_brackets(side, scope, place) for side in sides))
    if any(map(is_unknown, words)):
        return None
    match words:
        case [] | [_]:
            return any(words)
        case [left, "=" | "==" | "!=" as sign, right]:
            return left != right if sign == "!=" else left == right
        case ["!", *rest]:
            return negated(single_brackets(rest, scope, place))
        case [left, sign, right] if sign in _COMPARISONS:
            left_number, right_number = whole_number(left), whole_number(right)
            if left_number is None or right_number is None:
                return None
            return bool(OPERATORS[_COMPARISONS[sign]](left_number, right_number))
        case ["-z" | "-n" as sign, text]:
            return bool(text) if sign == "-n" else not text
        case ["-v", name]:
            return bool(scope.value(name))
        case [sign, name] if sign in _FILE_TESTS and scope.is_here:
            scope.findings.note(f"{place}: the test of {name or 'a file'} is answered as on this machine")
            answer = bool(name) and (scope.path(name) in scope.findings.written or _FILE_TESTS[sign](scope.path(name)))
            if name and not answer and sign in ("-e", "-f", "-r", "-s"):
                scope.findings.missing_file = unknown(place, f"{shown(name)}, which is not on this machine")
            return answer
    return None


def double_brackets(node: Node, expander: Expander) -> bool | None:
    if "Parts" in node:
        return single_brackets([expander.text(node)], expander.scope, expander.place(node))
    sign = node.get("Op")
    match sign:
        case None:
            return double_brackets(node["X"], expander)
        case "!":
            return negated(double_brackets(node["X"], expander))
        case "&&" | "||":
            return combined(sign == "||", *(double_brackets(node[side], expander) for side in "XY"))
        case "=" | "==" | "!=":
            answer = matches(expander.text(node["X"]), node["Y"], expander)
            return negated(answer) if sign == "!=" else answer
        case "=~":
            return _search(expander.text(node["X"]), node["Y"], expander)
    left = expander.text(node["X"])
    words = [left, sign, expander.text(node["Y"])] if "Y" in node else [sign, left]
    return single_brackets(words, expander.scope, expander.place(node))


def matches(text: str, pattern: Node, expander: Expander) -> bool | None:
    wanted = _pattern(pattern, expander, glob.escape)
    text = expander.scope.findings.to_compare(text)
    if is_unknown(text + wanted) or "[:" in wanted:  # fnmatch has no classes such as [[:digit:]]
        return None
    return fnmatch.fnmatchcase(without_unset(text), wanted.replace("[^", "[!"))


def _search(text: str, pattern: Node, expander: Expander) -> bool | None:
    wanted = _pattern(pattern, expander, re.escape)
    text = expander.scope.findings.to_compare(text)
    is_plain = "[[" not in wanted and not any("\\" in part.get("Value", "") for part in pattern["Parts"])
    expander.scope.assign("BASH_REMATCH", {"0": unknown(expander.place(pattern), "what a pattern has matched")})
    try:
        return bool(re.search(wanted, without_unset(text))) if is_plain and not is_unknown(text + wanted) else None
    except (re.error, OverflowError):
        return None


def _pattern(word: Node, expander: Expander, escape: Callable[[str], str]) -> str:
    """Expand a pattern, in which what stands in quotes matches only itself."""
    pattern = ""
    for part in word["Parts"]:
        text = expander.text({"Parts": [part]})
        pattern += escape(text) if part["Type"].endswith("Quoted") else text
    return without_unset(pattern)
