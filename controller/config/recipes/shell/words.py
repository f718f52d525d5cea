"""Bash's expansions: from a word as it is typed to the words that a command gets."""

import codecs
import fnmatch
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tidegate.controller.config.documents import MAX_VALUE_CHARS
from tidegate.controller.config.recipes.shell.arithmetic import calculate
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.text import (
    Place,
    Word,
    is_unknown,
    replace_references,
    unknown,
    unset,
    without_unset,
)
from tidegate.controller.errors import Refusal

_ESCAPES = {"": r"\\(.)", '"': r'\\([$`"\\])', "<<": r"\\([$`\\])"}  # by the kind of quoting
_OF_THE_RUN = ("?", "$", "!", "RANDOM", "SECONDS", "HOSTNAME")
_MAX_MATCHED_CHARS = 300


@dataclass(frozen=True)
class _Piece:
    text: str
    splits: bool = False  # at its blanks
    starts_word: bool = False


@dataclass(frozen=True)
class Expander:
    scope: Scope
    start: Place
    output_of: Callable[[list[Node], Place], str]

    def place(self, node: Node) -> Place:
        return self.start + int(node.get("Pos", {}).get("Line", 1) - 1)

    def text(self, word: Node | None, quoting: str = "") -> str:
        """Expand the word as in an assignment, where nothing is split."""
        pieces = self._pieces(word or {}, quoting)
        return "".join(f" {piece.text}" if piece.starts_word else piece.text for piece in pieces)

    def words(self, typed: list[Node]) -> list[Word]:
        words = [Word(text, self.place(word)) for word in typed for text in self._fields(word)]
        if words:
            self.scope.findings.spend(words[0].place, len(words) // 10)
        return words

    def number(self, expression: Node) -> int | None:
        return calculate(expression, self.scope, self.text)

    def index(self, node: Node, name: str) -> str:
        """Return the index into that variable, which is a table's key or a sum."""
        if "Index" not in node:
            return "0"
        value = self.scope.value(name)
        key = self.text(node["Index"])
        is_a_table = not all(map(str.isdecimal, value))
        if key and (is_a_table or not self.scope.value(key) or key in ("@", "*")) and not key.startswith("-"):
            return key
        number = self.number(node["Index"])
        if number is None:
            return self._gap_of(node["Index"])
        return str(number + len(value) if number < 0 else number)

    def _fields(self, word: Node) -> list[str]:
        if span := re.fullmatch(r"\{(\d{1,3})\.\.(\d{1,3})\}", word["Parts"][0].get("Value", "")):
            return [str(number) for number in range(int(span[1]), int(span[2]) + 1)]
        typed = word["Parts"][0].get("Value", "") if [part["Type"] for part in word["Parts"]] == ["Lit"] else ""
        if choices := re.fullmatch(r"([^{}\\~]*)\{([^{}\\]*,[^{}\\]*)\}([^{}\\]*)", typed):
            return [choices[1] + choice + choices[3] for choice in choices[2].split(",")]
        fields: list[str | None] = [None]
        for piece in self._pieces(word, ""):
            if piece.splits:
                self.scope.findings.refuse_split_secret(piece.text, None, self.place(word))
            for index, text in enumerate(re.split(r"[ \t\n]+", piece.text) if piece.splits else [piece.text]):
                if index > 0 or piece.starts_word:
                    fields.append(None)
                if text or not piece.splits:
                    fields[-1] = (fields[-1] or "") + text
        return [text for text in fields if text is not None]

    def _pieces(self, word: Node, quoting: str) -> Iterator[_Piece]:
        chars = 0
        for index, part in enumerate(word.get("Parts", [])):
            for piece in self._part(part, quoting, first=index == 0):
                chars += len(piece.text) + 1
                if chars > MAX_VALUE_CHARS:
                    raise Refusal(f"{self.place(part)}: a word grows past the limit of {MAX_VALUE_CHARS:,} characters")
                yield piece

    def _part(self, part: Node, quoting: str, first: bool) -> Iterator[_Piece]:
        place = self.place(part)
        typed = part.get("Value", "")
        match part["Type"]:
            case "Lit":
                text = re.sub(_ESCAPES[quoting], r"\1", typed)
                if first and not quoting and re.match(r"~(/|$)", typed):
                    text = (self.scope.text("HOME") or unknown(place, "the home folder")) + text[1:]
                yield _Piece(text)
            case "SglQuoted" if part.get("Dollar"):
                yield _Piece(codecs.decode(typed.encode("latin-1", "backslashreplace"), "unicode_escape", "replace"))
            case "SglQuoted":
                yield _Piece(f"'{typed}'" if quoting else typed)
            case "DblQuoted":
                yield from self._pieces(part, '"') if "Parts" in part else [_Piece("")]
            case "ParamExp":
                yield from self._parameter(part, quoting)
            case "CmdSubst":
                yield _Piece(self.output_of(part.get("Stmts", []), place), splits=not quoting)
            case "ArithmExp":
                number = self.number(part["X"]) if "X" in part else 0
                yield _Piece(self._gap_of(part["X"]) if number is None else str(number))
            case _:
                yield _Piece(unknown(place, "an expansion that only running the script can give"))

    def _gap_of(self, expression: Node) -> str:
        """Return the gap of the first operand that has one."""
        if "Parts" in expression:
            text = self.text(expression)
            text = self.scope.text(text) or text
            return text if is_unknown(text) else self._no_number(expression)
        gaps = [self._gap_of(expression[side]) for side in "XY" if side in expression]
        numbers = [self.number(expression[side]) for side in "XY" if side in expression]
        return gaps[numbers.index(None)] if None in numbers else self._no_number(expression)

    def _no_number(self, expression: Node) -> str:
        return unknown(self.place(expression), "a sum that cannot be worked out")

    def _parameter(self, part: Node, quoting: str) -> Iterator[_Piece]:
        name = part["Param"]["Value"]
        place = self.place(part)
        index = name if name in ("@", "*") else self.index(part, name)
        values = self._values(part, name, index)
        operator = part.get("Exp", {}).get("Op", "")
        operand = part.get("Exp", {}).get("Word", {})
        is_set = bool(without_unset("".join(values)) if ":" in operator else values)
        is_edited = bool(operator.strip(":-=?+") or {"Length", "Repl", "Slice"} & part.keys())
        if is_edited:
            gap = unknown(place, "a part of a secret")
            values = [replace_references(text, lambda secret: secret.public_value or gap) for text in values]
        takes_default = operator in ("-", ":-", "=", ":=") and index == "0" and not part.get("Excl")
        takes_operand = operator in (("+", ":+") if is_set else ("-", ":-"))
        if takes_default and (secret := self.scope.secret_or_default(name, lambda: self.text(operand, quoting))):
            values = [secret]
            if "=" in operator:
                self.scope.assign(name, {"0": secret})
        elif any(map(is_unknown, values)) and (operator or is_edited):
            values = [next(filter(is_unknown, values))]
        elif takes_operand:
            for operand_part in operand.get("Parts", []):
                for piece in self._part(operand_part, quoting, first=operand_part is operand["Parts"][0]):
                    is_bare = operand_part["Type"] == "Lit"
                    text = piece.text.replace("\\}", "}") if is_bare else piece.text
                    yield _Piece(text, piece.splits or (is_bare and not quoting), piece.starts_word)
            values = [""]
        elif operator in ("+", ":+"):
            values = [""]
        elif operator in ("=", ":=") and not is_set:
            values = [self.text(operand, quoting)]
            self.scope.assign(name, {"0": values[0]})
        elif part.get("Length"):
            values = [str(len(values) if index in ("@", "*") else len(without_unset("".join(values))))]
        elif "Slice" in part:
            values = self._slice(part, values if index in ("@", "*") else without_unset("".join(values)))
        elif not values and index not in ("@", "*"):
            values = [unset(place, name)]
        elif "Repl" in part or operator.strip(":-=?"):
            values = [self._edited(part, without_unset(text)) for text in values]
        for position, text in enumerate([" ".join(values)] if index == "*" else values):
            yield _Piece(text, splits=not quoting, starts_word=position > 0)

    def _values(self, part: Node, name: str, index: str) -> list[str]:
        value = self.scope.value(name)
        if name in _OF_THE_RUN and not value:
            return [unknown(self.place(part), f"${name}, which only running the script can give")]
        if index in ("@", "*"):
            return list(value if part.get("Excl") else value.values())
        if part.get("Excl"):
            value = self.scope.value(value.get("0", ""))
        if index in value:
            return [value[index]]
        gaps = [text for text in (index, *value.values()) if is_unknown(text)]
        return gaps[:1]

    def _slice(self, part: Node, whole: str | list[str]) -> list[str]:
        start, length = (self.number(part["Slice"][key]) if key in part["Slice"] else 0 for key in ("Offset", "Length"))
        if start is None or length is None:
            return [self._no_number(part)]
        if part["Param"]["Value"] in ("@", "*") and start > 0:  # a script's arguments count from 1
            start -= 1
        cut = whole[start:][: length if "Length" in part["Slice"] else None]
        return [cut] if isinstance(cut, str) else cut

    def _edited(self, part: Node, text: str) -> str:
        edit = part.get("Repl") or part.get("Exp", {})
        operator = edit.get("Op", "/")
        pattern = self.text(edit.get("Orig") or edit.get("Word"))
        if operator in (",,", "^^"):
            return text.lower() if operator == ",," else text.upper()
        if operator == "/" and pattern and not re.search(r"^[#%]|[*?[]", pattern) and len(text) < _MAX_MATCHED_CHARS:
            return text.replace(pattern, self.text(edit.get("With")), -1 if edit.get("All") else 1)
        if operator in ("#", "##", "%", "%%") and len(text) < _MAX_MATCHED_CHARS and not is_unknown(pattern):
            cuts = range(len(text) + 1) if operator in ("#", "%%") else range(len(text), -1, -1)
            if "#" in operator:
                return next((text[cut:] for cut in cuts if fnmatch.fnmatchcase(text[:cut], pattern)), text)
            return next((text[:cut] for cut in cuts if fnmatch.fnmatchcase(text[cut:], pattern)), text)
        return unknown(self.place(part), "an expansion that only running the script can give")
