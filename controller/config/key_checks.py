"""Find the keys of a config that would leave its endpoint open, be easy to guess, or never match."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tidegate.controller.config import typesetting
from tidegate.controller.config.schema import Config, Placement
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import flags_in, listed_after, means
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.runtimes.secrecy import Secrets

VLLM_KEY = "VLLM_API_KEY"
ADMIN_KEY = "SGLANG_ADMIN_API_KEY"
KEY_VARIABLES = (VLLM_KEY, ADMIN_KEY)
_UNEXPANDED = re.compile(r"([\w-]*-)?(\$[A-Z_][A-Z0-9_]*|\$[a-z]+_[a-z_]+|\$\{.*\}|\$\(.*\))")
_WRITE_A_REFERENCE = "would be a variable's name and not its value; write ${NAME}, in `env` or `engine_args`"


def has_key(config: Config, folder: Path) -> bool:
    """Tell whether the config itself makes the endpoint ask clients for a key."""
    return config.gateway.api_keys_file is not None or bool(stated_keys(config, folder))


def stated_keys(config: Config, folder: Path) -> tuple[str, ...]:
    """Return the keys that the config gives the engine."""
    return ENGINES[config.engine].api_keys(config.engine_args, first_nodes_env(config, folder, {}))


def first_nodes_env(config: Config, folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """`inherited` are the variables that an engine outside a container starts from."""
    beneath = _container_variables(config, folder) if config.container else inherited
    return {**beneath, **config.env, **(config.placement or [Placement()])[0].env}


def key_problems(config: Config, folder: Path) -> Iterator[str]:
    flag_keys = listed_after("--api-key", config.engine_args)
    if not flag_keys and any(means(flag, "--api-key") for flag in flags_in(config.engine_args)):
        yield "engine_args: --api-key is empty; give it a key, or leave it out. One that begins with - needs --api-key="
    stated = [("engine_args: --api-key", key) for key in flag_keys]
    sections = {"env": config.env}
    sections |= {f"placement[{index}].env": node.env for index, node in enumerate(config.placement)}
    sections["container.args"] = _container_variables(config, folder)
    for section, env in sections.items():
        stated += [(f"{section}: {name}", env[name]) for name in KEY_VARIABLES if name in env]
    for place, key in stated:
        if problem := _problem_of(key):
            yield f"{place} {problem}"
    for name, value in sections["container.args"].items():
        if name not in KEY_VARIABLES and _UNEXPANDED.fullmatch(value) and Secrets.among({name: value}).values:
            yield f"container.args: {name} {_WRITE_A_REFERENCE}"
    if "engine" not in config.model_fields_set and VLLM_KEY in config.env and not has_key(config, folder):
        yield f"env: {config.engine} does not read {VLLM_KEY}; set `engine: vllm`, or put --api-key in engine_args"


def _problem_of(key: str) -> str | None:
    if not key.strip():
        return "is empty; give it a key, or leave it out"
    if key != key.strip():
        return "begins or ends with a space or a line break, which no client can send"
    if _UNEXPANDED.fullmatch(key):
        return _WRITE_A_REFERENCE
    if problem := typesetting.problem_in(key):
        return f"is typeset: {problem}"
    return None


def _container_variables(config: Config, folder: Path) -> dict[str, str]:
    return read_args(config.container.args, folder).variables if config.container else {}
