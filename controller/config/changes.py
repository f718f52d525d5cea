"""The difference between the running config and another. Pure."""

import re
from dataclasses import dataclass

from tidegate.controller.config.resolved import ResolvedConfig

_FIXED = re.compile(r"name|state_dir|admin\..*|metrics\.listen")
_ABSENT = "not set"


@dataclass(frozen=True)
class Change:
    key: str
    old: str  # both without secrets
    new: str
    live: bool  # or it takes a new launch

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"

    @property
    def is_fixed(self) -> bool:
        """From `serve` to `stop`."""
        return bool(_FIXED.fullmatch(self.key))


def changes(running: ResolvedConfig, wanted: ResolvedConfig) -> list[Change]:
    old, new = _looked_up(running), _looked_up(wanted)
    at_launch, scrub = {*running.launch_settings(), *wanted.launch_settings()}, (running.secrets | wanted.secrets).scrub
    return [
        Change(key, scrub(old.get(key, _ABSENT)), scrub(new.get(key, _ABSENT)), key not in at_launch)
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]


def _looked_up(resolved: ResolvedConfig) -> dict[str, str]:
    """The same relative path in a config elsewhere is another one."""
    config, source = resolved.config, resolved.model.source
    return resolved.settings() | {
        "name": config.deployment_name,
        "model": source if source == config.model else f"{config.model} ({source})",
        "python": resolved.python or "auto",
        "state_dir": str(resolved.state_folder.parent),
    }
