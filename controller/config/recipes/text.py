"""A recipe's text, with where it stands and what is missing from it.

A value that cannot be known is a gap: a mark inside the text that carries its reason through variables, quotes and
nested shells. It is refused only if it reaches the config. A secret of the shell travels in the same way, as the mark
of a reference.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from tidegate.controller.errors import Refusal

TRY_RUNNING = "start the engine as you do today and run `tidegate import --running`"
OVER_THERE = "as the image or the other host has it"
_UNKNOWN, _UNSET, _END, _SECRET = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"  # Unicode keeps these out of all text
_GAP = re.compile(f"[{_UNKNOWN}{_UNSET}]((?:[0-9a-f]{{2}})*){_END}")
_UNSET_GAP = re.compile(f"{_UNSET}[0-9a-f]*{_END}")
_REFERENCE = re.compile(f"{_SECRET}((?:[0-9a-f]{{2}})*){_END}")


@dataclass(frozen=True)
class Place:
    line: int = 1
    file: str = ""  # if it is not the recipe itself

    def __add__(self, lines: int) -> "Place":
        return Place(self.line + lines, self.file)

    def __str__(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")


class ProcessPlace(Place):
    """An engine that runs now stands in no file. Its process id takes the place of the line."""

    def __str__(self) -> str:
        return f"process {self.line}"


class Word(str):
    place: Place

    def __new__(cls, text: str, place: Place) -> Self:
        word = super().__new__(cls, text)
        word.place = place
        return word


@dataclass(frozen=True)
class Reference:
    """A variable of the shell that the config names, in place of its value."""

    name: str
    is_set: bool = False
    default: str | None = None

    @property
    def mark(self) -> str:
        return _SECRET + json.dumps([self.name, self.is_set, self.default]).encode().hex() + _END

    @property
    def public_value(self) -> str | None:
        """Return what the variable stands for just now, if the recipe itself has written that."""
        return None if self.is_set else self.default

    def __str__(self) -> str:
        return f"${{{self.name}}}" if self.default is None else f"${{{self.name}:-{self.default}}}"


def split_at_references(text: str) -> Iterator[str | Reference]:
    for index, piece in enumerate(_REFERENCE.split(text)):
        if piece:
            yield Reference(*json.loads(bytes.fromhex(piece))) if index % 2 else piece


def references_in(text: str) -> list[Reference]:
    return [piece for piece in split_at_references(text) if isinstance(piece, Reference)]


def replace_references(text: str, value_of: Callable[[Reference], str]) -> str:
    return "".join(value_of(piece) if isinstance(piece, Reference) else piece for piece in split_at_references(text))


def refer_to_unset(text: str, is_a_secret: Callable[[str], bool]) -> str:
    """Turn the gap of each unset variable that is meant for a secret into a reference to it."""

    def referred(gap: re.Match[str]) -> str:
        variable = re.search(r"\$([A-Za-z_]\w*), which is not set$", gap_in(gap[0], "") or "")
        return Reference(variable[1]).mark if variable and is_a_secret(variable[1]) else gap[0]

    return _UNSET_GAP.sub(referred, text)


def unknown(place: Place, cause: str) -> str:
    return _UNKNOWN + f"{place}: {{}} depends on {cause}".encode(errors="replace").hex() + _END


def unset(place: Place, name: str) -> str:
    """Mark an unset variable. To a shell it is empty, but the recipe's author may have meant it to be set."""
    return absent(place, f"the script's argument ${name}" if name.isdecimal() else f"${name}, which is not set")


def absent(place: Place, cause: str) -> str:
    return _UNSET + unknown(place, cause)[1:]


def is_unknown(text: str) -> bool:
    return _UNKNOWN in text


def without_unset(text: str) -> str:
    return _UNSET_GAP.sub("", text)


def gap_in(text: str, what: str) -> str | None:
    """Say why `what`, which has this text, cannot be known."""
    gap = _GAP.search(without_unset(text)) or _GAP.search(text)
    return bytes.fromhex(gap[1]).decode(errors="replace").replace("{}", what, 1) if gap else None


def refuse_gaps(text: str, what: str) -> None:
    if reason := gap_in(text, what):
        way_out = f"write the value there, or {TRY_RUNNING}" if is_unknown(text) else "set it, or write the value there"
        if "the script's argument" in reason:
            way_out = "give the script's arguments after `--`"
        raise Refusal(f"{reason}; {way_out}")


def known(text: str, what: str) -> str:
    """Return the literal text, for a place in the config that takes no reference."""

    def value_of(reference: Reference) -> str:
        if reference.public_value is None:
            place = f"{text.place}: " if isinstance(text, Word) else ""
            raise Refusal(
                f"{place}{what} depends on ${reference.name}, which is taken for a secret; only `env` and "
                "`engine_args` can refer to one, so write the value there"
            )
        return reference.public_value

    refuse_gaps(text, what)
    return replace_references(text, value_of)


def shown(text: str) -> str:
    return replace_references(_GAP.sub("...", text), lambda reference: f"${reference.name}")


def names(listed: str) -> frozenset[str]:
    return frozenset(listed.split())
