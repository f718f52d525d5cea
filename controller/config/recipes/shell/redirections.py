"""What a command's redirections give it to read."""

import itertools

from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.shell.words import Expander
from tidegate.controller.config.recipes.text import Word
from tidegate.controller.errors import Refusal


def refuse_placeholders(redirections: list[Node], expand: Expander) -> None:
    """A shell reads `<model>` as two redirections, which would swallow the next word."""
    for first, second in itertools.pairwise(redirections):
        is_adjacent = first["Word"]["End"]["Offset"] == second["OpPos"]["Offset"]
        if (first["Op"], second["Op"]) == ("<", ">") and is_adjacent:
            raise Refusal(f"{expand.place(first)}: write a value in place of the <placeholder>")


def input_of(redirections: list[Node], expand: Expander) -> Word | None:
    for own in redirections:
        if own["Op"] == "<<<":
            return Word(expand.text(own["Word"]), expand.place(own))
        if "Hdoc" in own:
            typed = [part.get("Value", "") for part in own["Hdoc"]["Parts"]]
            is_bare = all(part["Type"] == "Lit" and "\\" not in part["Value"] for part in own["Word"]["Parts"])
            text = expand.text(own["Hdoc"], "<<") if is_bare else "".join(typed)
            return Word(text, expand.place(own["Hdoc"]))
    return None
