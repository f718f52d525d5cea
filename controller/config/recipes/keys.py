"""Which of the shell's variables are secrets, and how a config refers to them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tidegate.controller.config import references
from tidegate.controller.config.key_checks import KEY_VARIABLES, VLLM_KEY
from tidegate.controller.config.recipes.text import Reference, refuse_gaps, split_at_references
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import listed_after
from tidegate.workers.runtimes.secrecy import MIN_CHARS, Secrets

_A_VARIABLE = r"""["']?[\w-]{0,20}\$\{?([A-Za-z_]\w*)(?!\w|\}?["']?/)"""
_AFTER_KEY_FLAG = re.compile(r"""--(?:admin[-_])?api[-_]key[\s"'=,\\-]{1,80}?""" + _A_VARIABLE)
_JSON_VALUE = re.compile(r'"([\w-]+)"\s*:\s*"([^"<\[]{8,})"')
_BEARER = re.compile(r"Bearer(?: |%20)([^\s,\"]+)")
_ASSIGNED = re.compile(r"""\b(\w+)(?=(?:=|:[-=]|["']?: +)""" + _A_VARIABLE + ")")


def key_variables_in(text: str, already_known: set[str]) -> set[str]:
    """Return the variables from which the text takes an engine's key, whatever their names.

    They are told from the text, since a branch such as `${TEAM:+--api-key $TEAM}` is not run while one is unset.
    """
    variables = already_known | {*_AFTER_KEY_FLAG.findall(text)}
    assignments = _ASSIGNED.findall(text)
    while sources := {source for target, source in assignments if target in variables} - variables:
        variables |= sources
    return variables


def names_a_key(text: str) -> bool:
    return bool(re.search(rf"(?m)^[^#\n]*({VLLM_KEY}=|--api[-_]key)", text))


def has_secret_name(name: str) -> bool:
    return bool(Secrets.among({name: "any value"}).values)


def is_secret(name: str, value: str) -> bool:
    """Tell whether the value is one secret. The path of a key's file is none."""
    is_one_word = len(value.split()) == 1
    return is_one_word and not value.startswith(("/", "./", "../", "~/")) and bool(Secrets.among({name: value}).values)


def spelled_secrets(env: Mapping[str, str], engine_args: Sequence[str]) -> set[str]:
    """Return the secrets, or their parts, that stand there as text and not as references."""
    texts = [*env.values(), *engine_args]
    candidates = [*Secrets.among(env, engine_args).values, *_BEARER.findall("\n".join(texts))]
    candidates += [value for text in texts for name, value in _JSON_VALUE.findall(text) if has_secret_name(name)]
    secrets = [value for value in candidates if is_secret("secret", value)]
    secrets += [*listed_after("--api-key", engine_args), *(env.get(name, "") for name in KEY_VARIABLES)]
    return {piece for secret in secrets for piece in split_at_references(secret) if isinstance(piece, str)}


def variables_behind(secrets: Iterable[str], borrowed: Mapping[str, str]) -> set[str]:
    """Return the shell's variables that have gone into these secrets, on a way that their names did not show."""
    variables = set()
    for secret in secrets:
        for name, value in borrowed.items():
            if len(value) >= MIN_CHARS and value in secret:
                variables.add(name)
            elif len(secret) >= MIN_CHARS and secret in value.replace("=", " ").split():
                raise Refusal(
                    f"${name} has a secret among other words, and a config can refer only to a whole variable; "
                    "give the secret a variable of its own"
                )
    return variables


def spelled(text: str, what: str) -> str:
    """Return the text as `env` or `engine_args` must spell it."""
    refuse_gaps(text, what)
    spelling = ""
    for piece in split_at_references(text):
        if isinstance(piece, Reference) and spelling.endswith("$"):
            raise Refusal(f"{what}: a config cannot have a $ right before {piece}; make it part of the variable")
        spelling += str(piece) if isinstance(piece, Reference) else references.escape(piece)
    return spelling
