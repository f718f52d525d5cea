"""Run by a packed job before anything else: it takes the node's own Ray, which pip has not checked."""

import importlib.metadata
import re
import sys


def problem() -> str | None:
    needs = importlib.metadata.requires("tidegate") or ()
    oldest = next(need.removeprefix("ray>=") for need in needs if need.startswith("ray>="))
    way_out = f"Tidegate needs Ray {oldest} or later on every node: pip install 'ray[default]>={oldest}'"
    try:
        installed = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return f"{sys.executable} has no Ray. {way_out}"
    return f"{sys.executable} has Ray {installed}. {way_out}" if _release(installed) < _release(oldest) else None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


if __name__ == "__main__" and (message := problem()):
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
