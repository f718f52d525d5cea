"""Read the operator's `engine_args` as the engines' parsers do."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    """What decides, beside the model, which layouts an engine can run."""

    device: str | None = None
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)


def flags_in(engine_args: Sequence[str]) -> list[str]:
    return [flag for flag, _ in with_values(engine_args)]


def with_values(engine_args: Sequence[str]) -> list[tuple[str, str | None]]:
    """Pair each flag with what follows its `=`, or else with the next word."""
    pairs = []
    for word, following in itertools.zip_longest(engine_args, engine_args[1:]):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            pairs.append((flag.replace("_", "-"), value if equals else following))
    return pairs


def means(given: str, flag: str) -> bool:
    """Tell whether the word stands for that flag. Both engines take any unambiguous prefix of a long flag."""
    return given == flag or (given.startswith("--") and given != "--" and flag.startswith(given))


def has_any(flags: str, engine_args: Sequence[str]) -> bool:
    """vLLM also takes one key of a flag's JSON, as `--flag.key`."""
    return any(means(given.partition(".")[0], flag) for given in flags_in(engine_args) for flag in flags.split())


def values_of(flag: str, engine_args: Sequence[str]) -> list[str]:
    return [value for given, value in with_values(engine_args) if value is not None and means(given, flag)]


def listed_after(flag: str, engine_args: Sequence[str]) -> list[str]:
    """Return the values of a flag that takes several. As in the engines' parsers, its last mention counts."""
    values: list[str] = []
    for index, word in enumerate(engine_args):
        given, equals, value = word.partition("=")
        if means(given.replace("_", "-"), flag):
            following = itertools.takewhile(lambda later: not later.startswith("-"), engine_args[index + 1 :])
            values = [value] if equals else list(following)
    return values


def without(flags: str, engine_args: Sequence[str]) -> list[str]:
    """Return the arguments with every mention of those flags, and their values, left out."""
    kept = []
    in_values = False
    for word in engine_args:
        if word.startswith("-"):
            given, equals, _ = word.partition("=")
            is_flag = any(means(given.replace("_", "-"), flag) for flag in flags.split())
            in_values = is_flag and not equals
            if not is_flag:
                kept.append(word)
        elif not in_values:
            kept.append(word)
    return kept


def number_of(flags: str, engine_args: Sequence[str], default: int) -> int:
    """Return the last number that is given for any spelling in `flags`, or the default if that is 0 or absent."""
    number = 0
    for given, value in with_values(engine_args):
        is_flag = any(means(given, flag) for flag in flags.split())
        if is_flag and value and value.isdecimal() and len(value) < 10:
            number = int(value)
    return number or default


def loads_its_own_way(engine_args: Sequence[str]) -> bool:
    """Tell whether the weights may be elsewhere than usual, or in another form."""
    return has_any("--download-dir --load-format", engine_args)


def above_one(size: int) -> int | None:
    return size if size > 1 else None


def command_line(flags: Mapping[str, object], engine_args: Sequence[str]) -> list[str]:
    """`True` is a bare flag and `None` none at all. The operator's arguments come last and replace a default."""
    given = flags_in(engine_args)
    words = []
    for flag, value in flags.items():
        if value is not None and flag not in given:
            words.append(flag if value is True else f"{flag}={value}")
    return [*words, *engine_args]
