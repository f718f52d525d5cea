"""What a controller leaves with its workers, so that the next one can take over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tidegate.adapters.messages import Confirmation, Hello, Offer
from tidegate.controller.budget.fitting import Budget, Wishes
from tidegate.controller.budget.reports import Report
from tidegate.controller.events import Event
from tidegate.controller.recovery.incidents import CAUSES, Incident
from tidegate.workers.secrecy import Secrets
from tidegate.workers.spec import Remains

# Covers all that passes between a controller and its workers: their methods, the messages, and the classes here.
PROTOCOL = 2
KEPT_INCIDENTS = 5
KEPT_EVENTS = 100


@dataclass
class Journal:
    """It lasts from `serve` to `stop`."""

    device: str = ""
    generation: int = 0
    has_served: bool = False
    failures: int = 0  # in a row
    caution: int = 0
    restarts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0))
    incidents: tuple[Incident, ...] = ()
    remains: tuple[tuple[str, Remains], ...] = ()  # engines that are not known to be gone, with their nodes
    pins: dict[str, int | None] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    serving: bool = False  # or else the next controller launches anew


@dataclass(frozen=True)
class Fitted:
    """What a boot's budget was fitted to, so that it can be fitted again as real steps run."""

    wishes: Wishes
    late_bytes: Mapping[int, int]
    steps_key: str


@dataclass(frozen=True)
class Booted:
    """All that one boot found out."""

    hellos: Mapping[int, Hello]
    offers: Mapping[int, Offer]
    confirmations: Mapping[int, Confirmation]
    budget: Budget | None
    logits_bytes: int | None
    context_tokens: int
    report: Report | None
    report_path: str
    fitted: Fitted | None = None


def differences(running: Mapping[str, str], asked: Mapping[str, str], secrets: Secrets) -> Iterator[str]:
    """Between two sets of launch settings."""
    for key in sorted({*running, *asked}):
        if running.get(key) != asked.get(key):
            old, new = (secrets.scrub(settings.get(key, "not set")) for settings in (running, asked))
            yield (
                f"{key}: a secret in it has changed"
                if old == new
                else f"{key}: {old} is running, and {new} is asked for"
            )
