"""What the command line names as the config."""

import json
import os
from dataclasses import astuple, dataclass

_VARIABLE = "TIDEGATE_SOURCE"


@dataclass(frozen=True)
class Source:
    config_or_model: str
    service: str | None = None  # of a compose file
    arguments: tuple[str, ...] = ()  # for a script

    def as_env(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(astuple(self))}

    @classmethod
    def take_from_env(cls) -> "Source":
        """Read what `as_env` has handed to this process, and keep it from the process's children."""
        config_or_model, service, arguments = json.loads(os.environ.pop(_VARIABLE))
        return cls(config_or_model, service, tuple(arguments))
