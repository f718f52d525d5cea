"""Run in an engine's interpreter as `python -m tidegate.adapters.doctor ENGINE`; prints JSON."""

import importlib
import importlib.util
import json
import sys
from typing import Any

from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.patching.stack import engine_version


def examine(engine: str) -> dict[str, Any]:
    sources = Sources.of(engine)
    table = importlib.import_module(f"tidegate.adapters.{engine}.targets")
    hooks = []
    for need in table.NEEDS:
        for target in need.targets if need.applies(None, sources.exists) else ():
            try:
                sources.check(target)
                problem = None
            except (AdapterError, SyntaxError) as error:
                problem = str(error)
            hooks.append(
                {
                    "adapter": need.adapter,
                    "target": str(target),
                    "device": need.device,
                    "optional": need.optional,
                    "problem": problem,
                }
            )
    return {
        "engine": engine,
        "version": engine_version(engine),
        "python": sys.executable,
        "fits": not any(hook["problem"] and not hook["optional"] for hook in hooks),
        "native": [name for name, target in table.NATIVE.items() if sources.exists(target)],
        "hooks": hooks,
    }


if __name__ == "__main__":
    print(json.dumps(examine(sys.argv[1])))
