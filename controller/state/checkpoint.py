"""What a controller leaves for the next one, as versioned JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Capabilities, Confirmation, Hello, Offer
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.reports import Report
from tidegate.controller.state.events import Event
from tidegate.controller.state.incidents import CAUSES, WRONG_ANSWERS, Incident
from tidegate.workers.gateway.directions import EngineKeys
from tidegate.workers.spec import Address, AgentHandle, EngineHandle

# Covers all that passes between a controller and its workers: their methods, the messages, and the classes here.
PROTOCOL = 19
KEPT_EVENTS = 100

Record = TypeVar("Record")
_ADAPTERS: dict[type, TypeAdapter[Any]] = {}


@dataclass(frozen=True)
class WeightFailures:
    """What speaks against the kept weights under this config."""

    failure: str = ""  # none are kept from then on
    doubt: str = ""  # why those that are held now are not to be adopted
    refusals: int = 0  # boots in which a rank has found that it cannot use them


@dataclass(frozen=True)
class CacheFailures:
    """What speaks against the kept KV cache under this config."""

    failure: str = ""  # of a boot that ran out of memory beside it; none is kept from then on
    doubt: str = ""  # why the one that is held now is not to be adopted


@dataclass(frozen=True)
class History:
    """The supervisor's lasting state, from `serve` to `stop`."""

    device: str = ""
    generation: int = 0
    has_served: bool = False
    serving: bool = False  # or else the next controller launches anew
    failures: int = 0  # in a row, which set the wait before the next launch
    relaunches: int = 0  # of this boot, each with something given up
    lost_boots: int = 0  # before it first served: launches that lost a worker
    wrong_boots: int = 0  # since it last served: launches that gave wrong answers
    restarts: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0))
    incidents: tuple[Incident, ...] = ()
    on_trial: bool = False  # a new config is booting
    misfits: Mapping[Lever, str] = field(default_factory=dict)  # how managed boots of this build have failed
    weights: WeightFailures = WeightFailures()
    cache: CacheFailures = CacheFailures()
    is_cold: bool = False  # this boot is to measure a new profile

    @property
    def has_ended_for_wrong_answers(self) -> bool:
        """Tell whether the latest generation has."""
        return any(past.generation == self.generation and past.cause == WRONG_ANSWERS for past in self.incidents)


@dataclass(frozen=True)
class Placed:
    """Where the deployment runs, since Ray forgets that when its head starts anew."""

    bundles: list[dict[str, float]] = field(default_factory=list)
    agents: tuple[AgentHandle, ...] = ()  # by worker
    strays: tuple[AgentHandle, ...] = ()  # on nodes that it has left, and not known to have ended


@dataclass(frozen=True)
class Devices:
    address: str
    ids: tuple[str, ...]  # as in CUDA_VISIBLE_DEVICES; on a CPU, one empty id stands for the host's memory


Seat = tuple[Devices, ...]  # by worker


@dataclass(frozen=True)
class Seats:
    """Under `models`: the devices that the deployment has reserved, and those on which each replica runs."""

    reserved: tuple[Devices, ...] = ()
    taken: Mapping[int, Seat] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    history: History
    engines: tuple[tuple[str, EngineHandle], ...] = ()  # those that are not known to be gone, with their nodes
    pins: Mapping[str, int | float | None] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    engine_listen: Address | None = None
    placed: Placed = field(default_factory=Placed)
    engine_key: str | None = field(default=None, repr=False)
    others: tuple[int, ...] = ()  # in the first replica's: the numbers of the others
    leftovers: Mapping[int, tuple[AgentHandle, ...]] = field(default_factory=dict)  # and the strays of ended ones
    seats: Seats = field(default_factory=Seats)
    client_keys: EngineKeys | None = field(default=None, repr=False)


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
    fingerprint: str = ""  # of its profile; empty if that cannot be stored
    capabilities: Capabilities = field(default_factory=Capabilities)


def dumps(record: object) -> str:
    (plain,) = _adapter(type(record)).dump_python((record,), mode="json")
    return json.dumps({"format": _format(type(record)), "version": PROTOCOL, "content": plain})


def loads(kind: type[Record], text: str) -> Record:
    """Raise a `ValueError` for anything but what `dumps` of this protocol has made."""
    plain = json.loads(text)
    if not isinstance(plain, dict) or (plain.get("format"), plain.get("version")) != (_format(kind), PROTOCOL):
        raise ValueError(f"it is not a {_format(kind)} of version {PROTOCOL}")
    record: Record = _adapter(kind).validate_python((plain.get("content"),))[0]
    return record


def _format(kind: type) -> str:
    return f"tidegate-{kind.__name__.lower()}"


def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Return the adapter for a tuple of one, since a dataclass itself takes no config here."""
    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = TypeAdapter(tuple[kind], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
    return _ADAPTERS[kind]
