"""Find the dashes and quotes that a page or a word processor puts in place of the plain ones. Pure."""

import re
import unicodedata

_DASH = "[\u2010-\u2015\u2212\ufe58\ufe63\uff0d]"
_QUOTE = "[\xab\xbb\u2018-\u201e\uff02\uff07]"
_TYPESET = re.compile(
    rf"^-?({_DASH})(?:-|{_DASH})?(?:[A-Za-z]|$)|^--[\w-]*({_DASH})|(?:^|^[\w.-]+=|[{{\[]\s*)({_QUOTE})|"
    rf"^[^\xab\u2018\u201c]*({_QUOTE})$"
)


def problem_in(word: str) -> str | None:
    """Name a long dash or a curly quote that would turn a flag into a value, or become part of one."""
    if (match := _TYPESET.search(word)) is None:
        return None
    character = next(filter(None, match.groups()))
    plain = "- or --" if re.match(_DASH, character) else "a straight quote"
    return (
        f"{character} ({unicodedata.name(character).lower()}) means nothing to a shell or an engine; "
        f"type {plain} in its place"
    )
