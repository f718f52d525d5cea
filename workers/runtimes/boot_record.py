"""What a generation's ranks were told in their boot. A full standby is told the same, so it measures nothing."""

import dataclasses
from collections.abc import Iterator, Sequence

from tidegate.adapters.protocol.keeping import StandbyPlan
from tidegate.adapters.protocol.messages import (
    Agreement,
    Allowance,
    Capabilities,
    Caps,
    Confirmation,
    Go,
    Hello,
    Knobs,
    Loaded,
    Loading,
    Message,
    Offer,
    Proceed,
    Question,
)
from tidegate.workers.spec import LaunchError

# Both lie under the version of a generation's first knobs.
SCRATCH_VERSION, PARKING_VERSION = 0, 1


class BootRecord:
    capabilities: Capabilities
    caps: Caps
    allowance: Allowance
    go: Go

    def __init__(self) -> None:
        self.agreements: list[Agreement] = []
        self.confirmations: list[Confirmation] = []  # of this node's ranks, once the boot is over

    def note(self, questions: Sequence[Question], answer: Message) -> None:
        match answer:
            case Capabilities():
                self.capabilities = answer
            case Caps():
                self.caps = answer
            case Allowance():
                self.allowance = answer
            case Agreement():
                self.agreements.append(answer)
            case Go():
                self.go = answer
                self.confirmations = [question for question in questions if isinstance(question, Confirmation)]


class Replay:
    """Answers a standby's ranks. They get the same cache, chunk and graphs, and run no step of the probe."""

    def __init__(self, record: BootRecord, scratch_tokens: int, loan_bytes: int) -> None:
        label = record.confirmations[0].label if record.confirmations else None
        if label is None:
            raise LaunchError("the serving generation's cache cannot be resized")
        self._record = record
        self._plan = StandbyPlan(scratch_tokens, loan_bytes, label)
        self._agreements: Iterator[Agreement] = iter(record.agreements)
        self._knobs = dataclasses.replace(
            record.go.knobs, version=SCRATCH_VERSION, kv_tokens=scratch_tokens, hold=False, workspace_bytes=0
        )

    @property
    def parking_knobs(self) -> Knobs:
        return dataclasses.replace(self._knobs, version=PARKING_VERSION, parks=True)

    def answer(self, questions: Sequence[Question]) -> Message:
        """`questions` has that of each rank here."""
        record = self._record
        match questions[0]:
            case Hello():
                return dataclasses.replace(record.capabilities, standby=self._plan)
            case Loading():
                return record.caps
            case Loaded():
                return dataclasses.replace(record.allowance, stored=record.go.probed)
            case Offer():
                if (agreement := next(self._agreements, None)) is None:
                    raise LaunchError("it has made more offers than the serving generation")
                return agreement
            case Confirmation():
                if set(map(_outcome, questions)) != set(map(_outcome, record.confirmations)):
                    raise LaunchError("it has made another cache or chunk than the serving generation")
                return dataclasses.replace(record.go, knobs=self._knobs, is_standby=True)
        return Proceed()


def _outcome(question: Question) -> tuple[object, ...]:
    assert isinstance(question, Confirmation)
    return question.kv_tokens, question.context_tokens, question.max_chunk_tokens, question.addresses
