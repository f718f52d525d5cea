"""A private file with the endpoint's key as a header, so that the greeting's `curl` works and prints no secret."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from tidegate.controller.config.gateway_access import read_keys
from tidegate.controller.config.key_checks import first_nodes_env
from tidegate.controller.config.schema import Config, locate
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES

NAME = "authorization"


def client_key(config: Config, folder: Path, inherited: Mapping[str, str]) -> str | None:
    """Return a key that the endpoint takes. `inherited` are the variables that the first node's engine starts from."""
    keys = list(ENGINES[config.engine].api_keys(config.engine_args, first_nodes_env(config, folder, inherited)))
    if config.gateway.api_keys_file:
        with contextlib.suppress(Refusal):
            keys += (read_keys(locate(config.gateway.api_keys_file, folder)) or {}).values()
    return keys[0] if keys else None


def save(key: str, folder: Path) -> Path | None:
    """Return the file, or None if that folder cannot be written."""
    path = folder / NAME
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600, exist_ok=False)
        path.write_text(f"Authorization: Bearer {key}\n", errors="surrogateescape")
    except OSError:
        return None
    return path
