"""The fleet's step: from what is wanted and what runs to the next actions. Pure; `keeper` carries them out.

A replica keeps its number, and with it its nodes and its folder. So a change of config restarts each replica in its
place, the highest number first, while an extra one stands in. The first replica, whose node has the gateway, is last.
Under `models`, each model takes this step for itself.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.controller.config.changes import Revision


class Phase(enum.Enum):
    BOOTING = enum.auto()  # it has never served
    SERVING = enum.auto()
    DOWN = enum.auto()  # its supervisor is bringing it back
    CHANGING = enum.auto()  # the fleet has restarted it, and it does not serve again yet
    RESTING = enum.auto()  # it starts on demand, and there is none
    RETIRING = enum.auto()
    FAILED = enum.auto()  # its supervisor has given up


@dataclass(frozen=True)
class Wanted:
    revisions: tuple[Revision, ...]  # by replica
    extra: int | None = None  # the replica that is to serve the new config before any other is taken away for it
    frees_first: bool = False  # the replicas that go must make room for those that stay
    boots_singly: bool = False  # replicas may share a memory, so each must see what the others have taken


@dataclass(frozen=True)
class Replica:
    number: int
    revision: Revision  # the last that has booted there, or else its first
    phase: Phase
    refused: Revision | None = None  # one that has not booted there
    owes_restart: bool = False


class Verb(enum.Enum):
    START = "starting"
    CHANGE = "changing"
    RESTART = "restarting"
    RETIRE = "retiring"


@dataclass(frozen=True)
class Decision:
    reason: str = ""  # empty once the fleet is as it is wanted
    verb: Verb | None = None
    numbers: tuple[int, ...] = ()
    is_blocked: bool = False  # by a replica that is down


def step(wanted: Wanted, replicas: Sequence[Replica]) -> Decision:
    count = len(wanted.revisions)
    present = {replica.number for replica in replicas}
    kept = [replica for replica in replicas if replica.number < count and replica.phase is not Phase.FAILED]
    excess = [replica for replica in replicas if replica.number >= count and replica.phase is not Phase.RETIRING]
    outdated = [
        replica for replica in kept if wanted.revisions[replica.number] not in (replica.revision, replica.refused)
    ]
    missing = [number for number in range(count) if number not in present]

    useless = [replica for replica in excess if replica.phase is not Phase.SERVING and replica.number != wanted.extra]
    if leaving := excess if wanted.frees_first else useless:
        return _act(Verb.RETIRE, [replica.number for replica in leaving])
    if resting := [replica.number for replica in outdated if replica.phase is Phase.RESTING]:  # to be started anew
        return _act(Verb.RETIRE, resting)
    if stuck := [replica.number for replica in kept if replica.owes_restart and replica.phase is not Phase.SERVING]:
        return _act(Verb.RESTART, stuck)
    if busy := [replica for replica in replicas if replica.phase in (Phase.BOOTING, Phase.CHANGING, Phase.RETIRING)]:
        return _waiting_for(busy)
    if outdated and wanted.extra is not None and wanted.extra not in present:
        return _act(Verb.START, [wanted.extra])
    if outdated:
        return _take_away(Verb.CHANGE, outdated, replicas)
    if missing:
        return _act(Verb.START, missing[:1] if wanted.boots_singly else missing)
    if owing := [replica for replica in kept if replica.owes_restart]:
        return _take_away(Verb.RESTART, owing, replicas)
    if excess and not any(replica.phase is Phase.SERVING for replica in kept):
        return Decision("waiting for another replica to serve, before one is retired", is_blocked=True)
    return _act(Verb.RETIRE, [replica.number for replica in excess]) if excess else Decision()


def first_step(wanted: Wanted) -> tuple[int, ...]:
    """Return the replicas that boot beside the first one in a new deployment."""
    return () if wanted.boots_singly else tuple(range(1, len(wanted.revisions)))


def _take_away(verb: Verb, candidates: Sequence[Replica], replicas: Sequence[Replica]) -> Decision:
    """Choose one. A replica that is down costs nothing, and the last that serves waits for one that is down."""
    chosen = max(candidates, key=lambda replica: (replica.phase is Phase.DOWN, replica.number))
    others = {replica.phase for replica in replicas if replica is not chosen}
    if chosen.phase is Phase.SERVING and Phase.DOWN in others and Phase.SERVING not in others:
        return Decision(f"waiting for another replica to serve, before {verb.value} the last", is_blocked=True)
    return _act(verb, [chosen.number])


def _act(verb: Verb, numbers: Sequence[int]) -> Decision:
    return Decision(f"{verb.value} {_named(numbers)}", verb, tuple(numbers))


def _waiting_for(replicas: Sequence[Replica]) -> Decision:
    return Decision(f"waiting for {_named([replica.number for replica in replicas])}")


def _named(numbers: Sequence[int]) -> str:
    noun = "replica" if len(numbers) == 1 else "replicas"
    return f"{noun} {', '.join(map(str, numbers))}"
