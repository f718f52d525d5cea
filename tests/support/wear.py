"""A real SGLang that wears out: it wedges, leaks, or stops hitting its prefix cache."""

import json
import shutil
from pathlib import Path
from typing import Any

from tests.support.serve import IN_ENGINE, Served

SWITCH_PROMPT = [11, 22, 33, 44]
_MODULES = ("sglang.srt.managers.scheduler", "sglang.srt.model_executor.model_runner")


def with_faults(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add the adapter for these faults to a config of `streams`."""
    shutil.copy(IN_ENGINE / "wear_faults.py", folder)
    adapters = [{"file": "wear_faults.py", "module": module} for module in _MODULES]
    env = config["env"] | {"FAULT_SWITCH_PROMPT": json.dumps(SWITCH_PROMPT)}
    return config | {"adapters": [*config["adapters"], *adapters], "env": env}


def switch(served: Served) -> None:
    """Have all schedulers read the files `wedged` and `missing`. If it wedges them, this returns after the restart."""
    served.complete(SWITCH_PROMPT, 4)
