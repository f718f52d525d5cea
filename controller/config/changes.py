"""The difference between the running config and another. Pure."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tidegate.controller.config import entries, spelling
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.config.schema import Config, locate
from tidegate.workers.runtimes.secrecy import HIDDEN, Secrets

_FIXED = re.compile(r"name|models|state_dir|admin\..*|metrics\.listen")
_GATEWAY_FILES = ("gateway.api_keys_file", "gateway.tls.cert_file", "gateway.tls.key_file", "gateway.request_log")
_OF_A_NODE = re.compile(r"placement\[(\d+)\]")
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
        """Tell whether the key must stay the same from `serve` to `stop`."""
        return bool(_FIXED.fullmatch(self.key))


@dataclass(frozen=True)
class Revision:
    """It is the same for two configs of one replica, unless a change between them takes a new launch."""

    shared: str  # with the other replicas
    placement: str = ""


def changes(running: ResolvedConfig, wanted: ResolvedConfig) -> list[Change]:
    if bool(running.entries) != bool(wanted.entries):
        before, after = ("a list" if config.entries else _ABSENT for config in (running, wanted))
        return [Change("models", before, after, live=False)]
    found = own_changes(running, wanted)
    old, new = ({entry.model_name: entry for entry in config.entries} for config in (running, wanted))
    for name in {**old, **new}:
        if name in old and name in new:
            found += (replace(one, key=entries.with_prefix(name, one.key)) for one in own_changes(old[name], new[name]))
        else:
            before, after = (side[name].config.model if name in side else _ABSENT for side in (old, new))
            found.append(Change(f"models[{name}]", before, after, live=name in old))
    return found


def own_changes(running: ResolvedConfig, wanted: ResolvedConfig) -> list[Change]:
    """Compare two configs, or two entries, and leave their entries out."""
    old, new = _looked_up(running), _looked_up(wanted)
    staying_nodes = min(running.config.replicas, wanted.config.replicas) * wanted.config.parallel.nodes
    at_launch = {
        key
        for key in (*running.launch_settings(), *wanted.launch_settings())
        if not (node := _OF_A_NODE.match(key)) or int(node[1]) < staying_nodes
    }
    secrets = running.secrets | wanted.secrets
    old_words, new_words = _word_lists(running.config), _word_lists(wanted.config)

    def shown(key: str) -> tuple[str, str]:
        if key in old_words:
            return _differing_flags(old_words[key], new_words[key], secrets)
        return secrets.scrub(old.get(key, _ABSENT)), secrets.scrub(new.get(key, _ABSENT))

    differing = sorted(key for key in {*old, *new} if old.get(key) != new.get(key))
    return [Change(key, *shown(key), live=key not in at_launch) for key in differing]


def revision_of(resolved: ResolvedConfig) -> Revision:
    settings = _looked_up(resolved)

    def digest(is_of_nodes: bool) -> str:
        keys = sorted(key for key in resolved.launch_settings() if bool(_OF_A_NODE.match(key)) == is_of_nodes)
        return hashlib.sha256(repr([(key, settings[key]) for key in keys]).encode()).hexdigest()[:16]

    return Revision(digest(is_of_nodes=False), digest(is_of_nodes=True))


def _word_lists(config: Config) -> dict[str, list[str]]:
    return {"engine_args": config.engine_args, "container.args": config.container.args if config.container else []}


def _differing_flags(old: Sequence[str], new: Sequence[str], secrets: Secrets) -> tuple[str, str]:
    """Show the flags that only one side has. If only their order differs, show them all."""
    old_flags, new_flags = spelling.by_flag(old), spelling.by_flag(new)
    shared = set(old_flags) & set(new_flags) if set(old_flags) != set(new_flags) else set()

    def spelled(flags: Sequence[tuple[str, ...]]) -> str:
        words = (secrets.scrub(word) for flag in flags if flag not in shared for word in flag)
        return " ".join(word if word == HIDDEN else shlex.quote(word) for word in words) or _ABSENT

    return spelled(old_flags), spelled(new_flags)


def with_fixed_keys(document: dict[str, Any], running: ResolvedConfig) -> dict[str, Any]:
    """Return the document with the running values for the keys that cannot change, where it states none."""
    kept = {"name": running.config.deployment_name, "state_dir": str(running.state_folder.parent)}
    admin = (running.document.get("admin") or {}) | _stated(document.get("admin"))
    metrics = {"listen": str(running.config.metrics.listen)} | _stated(document.get("metrics"))
    return kept | _stated(document) | {"admin": admin, "metrics": metrics}


def _stated(section: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (section or {}).items() if value is not None}


def _looked_up(resolved: ResolvedConfig) -> dict[str, str]:
    """Return the settings with their paths resolved, since a relative path depends on where the config is."""
    config = resolved.config
    source = resolved.model.source
    settings = resolved.settings()
    files = {key: str(locate(settings[key], resolved.folder)) for key in _GATEWAY_FILES if key in settings}
    looked_up = {
        **files,
        "name": config.deployment_name,
        "model": source if source == config.model else f"{config.model} ({source})",
        "python": resolved.python or "auto",
        "state_dir": str(resolved.state_folder.parent),
    }
    return settings | {key: value for key, value in looked_up.items() if key in settings}
