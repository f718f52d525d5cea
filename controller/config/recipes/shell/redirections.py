"""What a command's redirections give it to read, and which files it writes."""

import itertools
from collections.abc import Sequence

from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.shell.words import Expander
from tidegate.controller.config.recipes.text import Word
from tidegate.controller.errors import Refusal


def refuse_placeholders(redirections: list[Node], expand: Expander) -> None:
    """Refuse a word such as `<model>`, which a shell reads as two redirections that swallow the next word."""
    for first, second in itertools.pairwise(redirections):
        is_adjacent = first["Word"]["End"]["Offset"] == second["OpPos"]["Offset"]
        if (first["Op"], second["Op"]) == ("<", ">") and is_adjacent:
            raise Refusal(f"{expand.place(first)}: write a value in place of the <placeholder>")


def input_of(redirections: list[Node], expand: Expander) -> Word | None:
    for redirection in redirections:
        if redirection["Op"] == "<<<":
            return Word(expand.text(redirection["Word"]), expand.place(redirection))
        if "Hdoc" in redirection:
            typed = [part.get("Value", "") for part in redirection["Hdoc"]["Parts"]]
            is_bare = all(part["Type"] == "Lit" and "\\" not in part["Value"] for part in redirection["Word"]["Parts"])
            text = expand.text(redirection["Hdoc"], "<<") if is_bare else "".join(typed)
            return Word(text, expand.place(redirection["Hdoc"]))
    return None


def record_writes(words: Sequence[Word], redirections: list[Node], given: Word | None, expand: Expander) -> None:
    """Keep a here-document that replaces a file. After any other write, the file's content is not known."""
    scope = expand.scope
    name, *arguments = words
    replaced = [expand.text(redirection["Word"]) for redirection in redirections if redirection["Op"] == ">"]
    altered = [expand.text(redirection["Word"]) for redirection in redirections if redirection["Op"] == ">>"]
    if name == "tee" and {"-a", "--append"} & {*arguments}:
        altered += arguments
    elif name == "tee":
        replaced += arguments
    if name == "sed" and any(word.startswith(("-i", "--in-place")) for word in arguments):
        altered += arguments
    if name in ("cat", "tee") and given is not None:
        for path in map(scope.path, replaced):
            scope.findings.written[path] = given
            scope.findings.altered.pop(path, None)
    else:
        altered += replaced
    scope.findings.altered |= {scope.path(target): name.place for target in altered}
