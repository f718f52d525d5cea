"""The API keys of one launch. They travel in the environment, which other users of the machine cannot read."""

import json
import os
import sys
from collections.abc import Mapping, Sequence

FLAG = "--api-key"
STATED_VARIABLE = "TIDEGATE_STATED_API_KEYS"  # the values of the operator's flag, as a JSON list
GENERATED_VARIABLE = "TIDEGATE_GENERATED_API_KEY"  # it counts only where the operator has given no key
PORT_VARIABLE = "TIDEGATE_ENGINE_PORT"


def accepted(flag_keys: Sequence[str], env: Mapping[str, str], engine_variable: str | None) -> tuple[str, ...]:
    """Returns the keys of the flag, or else the one in the engine's variable, or else the generated one."""
    variable_key = env.get(engine_variable, "") if engine_variable else ""
    for candidates in (flag_keys, [variable_key], [env.get(GENERATED_VARIABLE, "")]):
        if keys := tuple(key for key in candidates if key):
            return keys
    return ()


def of_this_engine(engine_variable: str | None) -> tuple[str, ...]:
    return accepted(json.loads(os.environ.get(STATED_VARIABLE, "[]")), os.environ, engine_variable)


def pass_to_launcher(keys: Sequence[str]) -> None:
    """Adds the flag before the launcher reads its command line. No process list shows what is added this way."""
    if len(keys) == 1:
        sys.argv.append(f"{FLAG}={keys[0]}")
    elif keys:
        sys.argv += [FLAG, *keys]
