"""Undo what a terminal, a web page or Markdown adds to a recipe. Every line keeps its number."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tidegate.controller.config import typesetting
from tidegate.controller.config.recipes.text import Place, Word, without_unset
from tidegate.controller.errors import Refusal

_FENCE = re.compile(r"( *+)(?:`{3,}+|~{3,}+)[ \t]*+([^`\s]*+)[^`]*")
_SHELL_LABEL = re.compile(r"|(ba|z)?sh([-_]?session)?|shell.*|console|terminal")
_NAMES_AN_ENGINE = re.compile(r"(?i)vllm|sglang")
_STARTS_AN_ENGINE = re.compile(r"(vllm|sglang)\W+serve|launch_server|api_server|(docker|podman)\s+run")
_PROMPT = re.compile(
    r" *(?:\([\w.-]+\) )*(?:[\w.-]+@[\w.-]+[: ][^\s$#]* ?[$#%]|\[[\w.-]+@[^\]]+\][$#]|(?:ba)?sh-[\d.]+[$#]|[$%\u276f])"
    r"(?: +|$)"
)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_INVISIBLE = "\xad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"
_ODD_SPACES = str.maketrans({**dict.fromkeys("\xa0\u2002\u2003\u2007\u2009\u202f", " "), **dict.fromkeys(_INVISIBLE)})
_SETS_IN_ANOTHER_SHELL = re.compile(r"setenv |set (-[gxU]+ )*[A-Z_][A-Z0-9_]*[ =]|[A-Z_][A-Z0-9_]* =|:[A-Z_]+( |=)")


@dataclass
class _Block:
    label: str
    lines: dict[int, str]  # by index

    @property
    def text(self) -> str:
        return "\n".join(self.lines.values())


def as_typed(pasted: str) -> tuple[str, list[str]]:
    """Return the recipe alone, and a note for each thing that is taken out of it."""
    lines = re.sub(r"\r+\n?", "\n", _COLOUR_CODE.sub("", pasted)).split("\n")
    notes = []
    if odd := [index for index, line in enumerate(lines) if line.translate(_ODD_SPACES) != line]:
        notes.append(f"{Place(odd[0] + 1)}: no-break spaces are read as spaces, and invisible ones are left out")
        lines = [line.translate(_ODD_SPACES) for line in lines]
    if all(line.startswith(">") for line in lines if line.strip()):  # a quotation, or a terminal's prompts
        lines = [re.sub("^> ?", "", line) for line in lines]
    if not pasted.startswith("#!") and (fenced := _fenced_recipe(lines)):
        is_prose = [index not in fenced and line.strip() and not _FENCE.match(line) for index, line in enumerate(lines)]
        keyed = [index for index, line in enumerate(lines) if re.search(r"VLLM_API_KEY=\S", line)]
        if keyed and fenced.keys().isdisjoint(keyed) and "--api-key" not in "".join(fenced.values()):
            raise Refusal(f"{Place(keyed[0] + 1)}: a key is set outside the fenced code; move it in there")
        if any(is_prose):
            notes.append("only the fenced code is read; add to the config what the text around it asks for")
        lines = [fenced.get(index, "") for index in range(len(lines))]
    return "\n".join(_without_prompts(lines)), notes


def refuse_typesetting(words: Iterable[str], place: Place) -> None:
    """Refuse a long dash or a curly quote, which would turn a flag into a value or become part of one."""
    for word in words:
        if problem := typesetting.problem_in(word):
            raise Refusal(f"{getattr(word, 'place', place)}: {problem}")


def refuse_foreign_assignment(words: Sequence[Word]) -> None:
    """Refuse `NAME = value` and the forms of fish, csh and Windows, with which Bash would lose the variable."""
    if _SETS_IN_ANOTHER_SHELL.match(without_unset(" ".join(words))):
        raise Refusal(f"{words[0].place}: this sets no variable in Bash; write it as `export NAME=value`")


def _fenced_recipe(lines: list[str]) -> dict[int, str]:
    """Return the lines of all shell blocks, or else those of the first block that is a file for an engine."""
    blocks = list(_blocks(lines))
    scripts = [block for block in blocks if _SHELL_LABEL.fullmatch(block.label)]
    if any(_STARTS_AN_ENGINE.search(block.text) for block in scripts):
        return {index: line for block in scripts for index, line in block.lines.items()}
    files = [block for block in blocks if _NAMES_AN_ENGINE.search(block.text) or _is_outer_fence(lines[0])]
    return files[0].lines if files else {}


def _blocks(lines: list[str]) -> Iterator[_Block]:
    if any(re.match(r"(command|services):", line) for line in lines) and not any(map(_is_outer_fence, lines)):
        return  # an indented fence is part of a YAML value, such as a description
    block = None
    indent = ""
    for index, line in enumerate(lines):
        if (fence := _FENCE.fullmatch(line)) is None:
            if block:
                block.lines[index] = line.removeprefix(indent)
        elif block:
            yield block
            block = None
        else:
            block = _Block(fence[2].lower(), {})
            indent = fence[1]
    if block:
        yield block


def _is_outer_fence(line: str) -> bool:
    return line.startswith(("```", "~~~"))


def _without_prompts(lines: list[str]) -> Iterator[str]:
    is_continued = False
    for line in lines:
        prompt = re.match("> ", line) if is_continued else _PROMPT.match(line)
        yield line[prompt.end() :] if prompt else line
        is_continued = line.endswith("\\") and (bool(prompt) or is_continued)
