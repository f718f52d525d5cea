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
    """Return the first problem of each adapter that cannot work. One with only optional targets needs any of them."""
    by_adapter: dict[str, list[Finding]] = {}
    for finding in findings:
        by_adapter.setdefault(finding.need.adapter, []).append(finding)
    first_problems = {}
    for adapter, its_findings in by_adapter.items():
        decisive = [finding for finding in its_findings if not finding.need.optional]
        if not decisive and all(finding.problem for finding in its_findings):
            decisive = its_findings
        problems = [finding.problem for finding in decisive if finding.problem]
        if len(problems) == 1:
            first_problems[adapter] = problems[0]
        elif problems:
            first_problems[adapter] = f"{problems[0]}, and {len(problems) - 1} more"
    return first_problems


def lacks_of(problems: Mapping[str, str], uses: Uses) -> Lacks:
    lacks = {}
    for lever, adapters in uses.items():
        if misfit := next((adapter for adapter in adapters if adapter in problems), None):
            lacks[lever] = problems[misfit]
    return lacks
