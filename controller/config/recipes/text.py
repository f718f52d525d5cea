"""A recipe's text, with where it stands and what is missing from it.

A value that cannot be known is a gap: a mark inside the text that carries its reason through variables, quotes and
nested shells. It is refused only if it reaches the config.
"""

import re
from dataclasses import dataclass
from typing import Self

from tidegate.controller.errors import Refusal

OVER_THERE = "as the image or the other host has it"
_UNKNOWN, _UNSET, _END = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode keeps these out of all text
_GAP = re.compile(f"[{_UNKNOWN}{_UNSET}]((?:[0-9a-f]{{2}})*){_END}")
_UNSET_GAP = re.compile(f"{_UNSET}[0-9a-f]*{_END}")


@dataclass(frozen=True)
class Place:
    line: int = 1
    file: str = ""  # if it is not the recipe itself

    def __add__(self, lines: int) -> "Place":
        return Place(self.line + lines, self.file)

    def __str__(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")


class Word(str):
    place: Place

    def __new__(cls, text: str, place: Place) -> Self:
        word = super().__new__(cls, text)
        word.place = place
        return word


def unknown(place: Place, cause: str) -> str:
    return _UNKNOWN + f"{place}: {{}} depends on {cause}".encode(errors="replace").hex() + _END


def unset(place: Place, name: str) -> str:
    """To a shell it is empty, but the recipe's author may have meant it to be set."""
    return absent(place, f"the script's argument ${name}" if name.isdecimal() else f"${name}, which is not set")


def absent(place: Place, cause: str) -> str:
    return _UNSET + unknown(place, cause)[1:]


def is_unknown(text: str) -> bool:
    return _UNKNOWN in text


def without_unset(text: str) -> str:
    return _UNSET_GAP.sub("", text)


def gap_in(text: str, what: str) -> str | None:
    """Why `what`, which has this text, cannot be known."""
    gap = _GAP.search(without_unset(text)) or _GAP.search(text)
    return bytes.fromhex(gap[1]).decode(errors="replace").replace("{}", what, 1) if gap else None


def known(text: str, what: str) -> str:
    if reason := gap_in(text, what):
        way_out = "write the value there instead" if is_unknown(text) else "set it, or write the value there"
        raise Refusal(f"{reason}; {way_out}")
    return str(text)


def shown(text: str) -> str:
    return _GAP.sub("...", text)


def names(listed: str) -> frozenset[str]:
    return frozenset(listed.split())
