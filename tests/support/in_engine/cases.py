"""Run a script's cases, and print the lines that `scripts.failed_cases` reads."""

import json
import traceback


def report(cases):
    for case in cases:
        try:
            case()
            problems = []
        except Exception:
            problems = [traceback.format_exc()]
        print(json.dumps({"case": case.__name__, "problems": problems}), flush=True)
