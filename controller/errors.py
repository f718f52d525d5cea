"""Errors that an operator reads. Each message names the cause and, where there is one, the way out."""

import difflib
from collections.abc import Iterable

from tidegate.adapters.protocol.levers import Lever


class TidegateError(Exception):
    exit_status = 1


class Refusal(TidegateError):
    """What was asked for is wrong or does not fit. Asking again will not help."""

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class EngineFailure(TidegateError):
    """A rank, an engine or a worker is lost or broken."""

    def __init__(
        self, message: str, out_of_memory: bool = False, misfit: Lever | None = None, precedes_keeping: bool = False
    ) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory
        self.misfit = misfit
        self.precedes_keeping = precedes_keeping  # it came before any weight was moved


class Lost(EngineFailure):
    """A worker, its node or the link to it. The engine and the config are not to blame."""


class Stalled(EngineFailure):
    pass


class WrongAnswers(EngineFailure):
    """The engine runs, and what it computes is garbage."""


class Interrupted(Exception):
    """The operator has asked for a stop, a restart or another config."""


class NotReady(TidegateError):
    """The deployment is not in a state to do this."""


def suggest(word: str, known: Iterable[str]) -> str:
    options = list(known)
    close = difflib.get_close_matches(word.lower(), options, n=1) or [o for o in options if o.startswith(word.lower())]
    return f"did you mean {close[0]}?" if close else f"expected one of {', '.join(options)}"
