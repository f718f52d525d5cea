"""The list of the memory policy's tuned constants in `docs/architecture.md`, held to the code."""

import ast
import importlib
import re
from fractions import Fraction

from tests.support.scripts import ROOT

POLICY = ("adapters/domain", "adapters/memory", "controller/boot", "controller/budget", "controller/tuning")
NOT_POLICY = ("stored.py", "canary.py")
MODULES = [
    *(path for folder in POLICY for path in sorted((ROOT / folder).glob("*.py")) if path.name not in NOT_POLICY),
    ROOT / "adapters/rank.py",
    ROOT / "adapters/resizing/resizer.py",
    ROOT / "adapters/resizing/rank_cache.py",
    ROOT / "controller/state/lessons.py",
    ROOT / "controller/state/profiles.py",
]
# Named numbers that decide no size and no wait of the policy, by what they are.
NOT_TUNED = {
    "polling and sampling": "INTERVAL_S MIN_READINGS MAX_READINGS QUIET_READINGS PEAK_WINDOW_S POLL_S TICK_S "
    "SAMPLE_INTERVAL_S RELEASE_EVERY_S PROGRESS_EVERY_S",
    "timeouts": "APPLY_TIMEOUT_S FAILED_ALONE_S QUERY_TIMEOUT_S STALE_S PROMETHEUS_STALE_S",
    "bounds on files, messages and caches": "KEPT_STEPS KEPT_REPORTS KEPT_CONFIGS KEPT_PROFILES KEPT_KNOBS MAX_BYTES "
    "MAX_ANSWER_BYTES MAX_ERROR_CHARS MAX_DELIVERIES ANY_PREFIX_TOKENS",
    "versions": "VERSION VERSION_STEP VERSIONS_IN_FLIGHT",
    "facts": "MIB LOGIT_BYTES POINTS_FOR_TWO_SLOPES WARM_UP_BLOCKS",
    "the same as a listed one": "MIN_CONTEXT_TOKENS WHOLE HALF NONE",
}
# Halves and per cent, and the few others by their file: units, a file's mode, a float's error, digests and a default.
PLAIN_NUMBERS = {0, 1, 2, 100}
OTHER_NUMBERS = {
    "exhaustion.py": {1024},
    "host.py": {1024},
    "recorder.py": {0o600},
    "meter.py": {1e-6},
    "adapter_check.py": {12},
    "fingerprint.py": {16},
    "fitting.py": {2048},
}
UNITS = {"": 1, "s": 1, "h": 3600, "MiB": 1 << 20, "GiB": 1 << 30}


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def listed():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Tuned constants")[2].partition("\n## ")[0]
    constants = {}
    for name, cell in re.findall(r"^\| `(\w+)` \| (.+?) \| \S.+ \|$", section, re.M):
        parts = (part.partition(" ") for part in cell.split(", "))
        constants[name] = tuple(float(Fraction(number.replace(",", "")) * UNITS[unit]) for number, _, unit in parts)
    return constants


def names_in(statement):
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


def split(path):
    """Return the names of a module's constants, and its other statements."""
    names, others = [], []
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and all(map(str.isupper, names_in(statement))):
            names += names_in(statement)
        else:
            others.append(statement)
    return names, others


def named_numbers():
    for path in MODULES:
        module = importlib.import_module(".".join(["tidegate", *path.relative_to(ROOT).with_suffix("").parts]))
        for name in split(path)[0]:
            value = getattr(module, name)
            if type(value) in (int, float, tuple) and all(type(part) in (int, float) for part in as_tuple(value)):
                yield name, as_tuple(value)


def test_the_list_has_every_tuned_constant_with_its_value_and_no_more_than_30():
    not_tuned = set(" ".join(NOT_TUNED.values()).split())
    tuned = [(name, value) for name, value in named_numbers() if name not in not_tuned]
    assert sorted(tuned) == sorted(listed().items()) and len(tuned) <= 30
    assert not_tuned <= dict(named_numbers()).keys()


def test_no_tuned_number_stands_in_the_code_without_a_name():
    unnamed = [
        f"{path.name}:{node.lineno}: {node.value}"
        for path in MODULES
        for statement in split(path)[1]
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if node.value not in PLAIN_NUMBERS | OTHER_NUMBERS.get(path.name, set())
    ]
    assert unnamed == []
