"""Which of the built-in adapters fit a build, and which levers go with those that do not."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tidegate.adapters.patching.hooks import AdapterError, Need, Target
from tidegate.adapters.protocol.levers import Lacks, Lever

ESSENTIAL = "boot"  # without this adapter, no process knows that it is a rank

Uses = Mapping[Lever, tuple[str, ...]]  # the adapters that each lever needs


@dataclass(frozen=True)
class Finding:
    need: Need
    target: Target
    problem: str | None


def survey(needs: Iterable[Need], check: Callable[[Need, Target], None]) -> list[Finding]:
    def problem(need: Need, target: Target) -> str | None:
        try:
            check(need, target)
        except (AdapterError, SyntaxError) as error:
            return str(error)
        return None

    return [Finding(need, target, problem(need, target)) for need in needs for target in need.targets]


def misfits(findings: Iterable[Finding]) -> dict[str, str]:
    """The first problem of each adapter that cannot work. One with only optional targets needs any one of them."""
    by_adapter: dict[str, list[Finding]] = {}
    for finding in findings:
        by_adapter.setdefault(finding.need.adapter, []).append(finding)
    found = {}
    for adapter, own in by_adapter.items():
        decisive = [f for f in own if not f.need.optional] or (own if all(f.problem for f in own) else [])
        if problems := [finding.problem for finding in decisive if finding.problem]:
            found[adapter] = problems[0] + f", and {len(problems) - 1} more" * (len(problems) > 1)
    return found


def lacks_of(problems: Mapping[str, str], uses: Uses) -> Lacks:
    return {lever: problems[name] for lever, names in uses.items() for name in reversed(names) if name in problems}
