"""Run in an engine's interpreter as `python -m tidegate.adapters.doctor ENGINE`; prints JSON."""

import importlib
import json
import sys
from typing import Any

from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.patching.stack import engine_version
from tidegate.adapters.patching.survey import ESSENTIAL, lacks_of, misfits, survey
from tidegate.adapters.protocol.levers import Lever, grant


def examine(engine: str) -> dict[str, Any]:
    """Check the engine's sources against the hooks. The mode and levers are for a GPU and a layout that is managed."""
    sources = Sources.of(engine)
    table = importlib.import_module(f"tidegate.adapters.{engine}.targets")
    needs = (need for need in table.NEEDS if need.applies(None, sources.exists))
    findings = survey(needs, lambda _, target: sources.check(target))
    problems = misfits(finding for finding in findings if finding.need.device != "cpu")
    usable = ESSENTIAL not in problems
    lacks = lacks_of(problems, table.USES)
    mode, levers = grant("auto", lacks)
    return {
        "engine": engine,
        "version": engine_version(engine),
        "python": sys.executable,
        "fits": usable,
        "mode": mode if usable else None,
        "levers": list(levers) if usable else [],
        "lacks": lacks if usable else dict.fromkeys(Lever, problems[ESSENTIAL]),
        "native": [name for name, target in table.NATIVE.items() if sources.exists(target)],
        "hooks": [
            {
                "adapter": finding.need.adapter,
                "target": str(finding.target),
                "device": finding.need.device,
                "optional": finding.need.optional,
                "problem": finding.problem,
            }
            for finding in findings
        ],
    }


if __name__ == "__main__":
    print(json.dumps(examine(sys.argv[1])))
