"""Carry out the models' turns and the division of their memory, from what their boards and the gateway show."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tidegate.adapters.memory.governor import IDLE_S
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.controller.budget.neighbours import Neighbours
from tidegate.controller.cluster.seating import Place, Seating, places_of
from tidegate.controller.fleet import holdings, turns
from tidegate.controller.fleet.dividing import Appetite
from tidegate.controller.fleet.holdings import Holding
from tidegate.controller.fleet.ledger import Ledger
from tidegate.controller.fleet.making_room import make_room
from tidegate.controller.fleet.member import Member
from tidegate.controller.fleet.step import Phase
from tidegate.controller.fleet.turns import Stage, Tenant
from tidegate.controller.replica.turn import Turn
from tidegate.workers.gateway.directions import GatewayView

MOST_STANDBYS = 2  # under `standby: auto`; each takes a few GiB of the host's memory
ADOPTED_BOOT_S = 60  # stands for a boot that the last controller has timed
UNMEASURED_WEIGHTS = 2  # a model that has never booted is taken to need so many times its weights


@dataclass
class _Record:
    """What is remembered of one replica."""

    member: Member
    turn: Turn
    stage: Stage = Stage.EMPTY
    stage_at: float = 0
    active_at: float = -math.inf
    left_at: float = -math.inf  # when it last gave way or was idle
    requests_total: int = 0
    written_when_idle: int = 0
    granted_at: float | None = None
    granted_bytes: float = 0  # what was free then
    is_waking: bool = False  # and not booting
    boot_s: float = ADOPTED_BOOT_S
    revision: object = None  # the rest is of that one
    need_bytes: float | None = None
    can_grow: bool = False
    too_little_bytes: float = 0
    places: frozenset[Place] = field(default_factory=frozenset)


class Tenancy:
    """Only the keeper's thread calls it."""

    def __init__(self, seating: Seating) -> None:
        self.seating = seating
        self._records: dict[int, _Record] = {}
        self._ledger = Ledger()

    def idle_s(self, member: Member, now: float) -> float:
        return now - self._records[member.number].active_at if member.number in self._records else math.inf

    def tend(self, members: Sequence[Member], gateway: GatewayView | None, now: float) -> None:
        self._follow(members, gateway, now)
        held = self._holdings(now)
        tenants = [self._tenant(record, held.get(number), now) for number, record in self._records.items()]
        decision = turns.decide(tenants, holdings.room_bytes(held))
        for number, reason in decision.leaving.items():
            self._records[number].left_at = now
            self._records[number].turn.may_stand_by |= number in decision.sleeping
            _want(self._records[number], False)
            self._records[number].turn.leave(reason, may_sleep=number in decision.sleeping)
        unsettled = [tenant for tenant in tenants if tenant.stage is Stage.MOVING or tenant.holds_memory]
        frozen = {place for tenant in unsettled for place in tenant.places}
        frozen |= {place for number in decision.leaving for place in self._records[number].places}
        for number, others_could_leave in decision.admitted.items():
            self._admit(self._records[number], held, others_could_leave, now)
            frozen |= self._records[number].places
        sharing = [member.number for member in members if member.parts.board.snapshot.shares_memory]
        self._grant(self._ledger.grants(held, sharing, frozen, now))

    def _follow(self, members: Sequence[Member], gateway: GatewayView | None, now: float) -> None:
        records = {}
        for member in members:
            if member.turn is not None:
                known = self._records.get(member.number)
                record = known if known and known.member is member else _Record(member, member.turn)
                record.places = frozenset(places_of(self.seating.seats.taken.get(member.number, ())))
                records[member.number] = record
        self._records = records
        sharers = collections.Counter(place for record in records.values() for place in record.places)
        serving_bases = {record.member.base for record in records.values() if _serves(record)}
        for record in records.values():
            record.turn.has_neighbours = any(sharers[place] > 1 for place in record.places)
            _note_sharing(record)
            self._follow_demand(record, record.member.base in serving_bases, gateway, now)
        stopped = [record for record in records.values() if not (record.turn.is_wanted or record.member.ending.done())]
        stopped.sort(key=lambda record: -record.active_at)
        automatic = [record for record in stopped if _stands_by_if_likely(record.member)][:MOST_STANDBYS]
        for record in records.values():
            is_chosen = any(record is other for other in automatic)
            record.turn.may_stand_by = is_chosen or record.member.setups.current.standby is True

    def _follow_demand(self, record: _Record, model_serves: bool, gateway: GatewayView | None, now: float) -> None:
        """A request asks for all replicas of its model, also if it need not wait since one of them serves.

        While the gateway is silent, nothing is known to be idle.
        """
        member, turn = record.member, record.turn
        identity = member.parts.board.snapshot.identity
        is_asked_for = turn.is_wanted and not turn.leaving_reason
        if gateway and gateway.pid:
            view = gateway.of_model(identity.model_name)
            if view.open_requests or view.requests_total != record.requests_total:
                record.active_at = now
            record.requests_total = view.requests_total
            is_asked_for = view.held > 0 or (model_serves and record.active_at > record.left_at)
        else:
            record.active_at = max(record.active_at, now if turn.holds_memory else -math.inf)
        stays = turn.holds_memory and not turn.leaving_reason
        _want(record, not identity.is_on_demand or is_asked_for or stays or member.is_on_trial)

    def _holdings(self, now: float) -> dict[int, Holding]:
        held = {}
        for number, record in self._records.items():
            snapshot = record.member.parts.board.snapshot
            seat = self.seating.seats.taken.get(number, ())
            if record.turn.is_asleep and (holding := holdings.holding_asleep(snapshot, seat)):
                held[number] = holding
            if not _serves(record):
                record.written_when_idle = 0
                continue
            if now - record.active_at >= IDLE_S:
                appetite, record.written_when_idle = Appetite.IDLE, holdings.written_tokens(snapshot)
            else:
                appetite = Appetite.HUNGRY if holdings.is_hungry(snapshot, record.written_when_idle) else Appetite.BUSY
            if holding := holdings.holding_of(snapshot, seat, appetite):
                held[number] = holding
        return held

    def _tenant(self, record: _Record, holding: Holding | None, now: float) -> Tenant:
        member, turn = record.member, record.turn
        setup = member.setups.current
        is_asleep = turn.is_asleep and not member.ending.done()
        serving = holding if holding and _serves(record) else None
        self._learn(record, serving, now)
        if member.ending.done():
            stage = Stage.EMPTY
        elif is_asleep and turn.leaving_reason:
            stage = Stage.MOVING
        elif turn.is_asking and turn.is_wanted:
            stage = Stage.ASKING
        elif serving:
            stage = Stage.SERVING
        else:
            stage = Stage.MOVING if turn.holds_memory else Stage.EMPTY
        if stage is not record.stage:
            record.stage, record.stage_at = stage, now
        listing = setup.listing
        assert listing is not None
        return Tenant(
            member.number,
            listing.name,
            record.places,
            stage,
            now - record.stage_at,
            listing.is_on_demand,
            listing.idle_stop_s,
            now - record.active_at,
            record.boot_s,
            stage is Stage.ASKING and turn.holds_memory,
            self._need_bytes(record),
            holding.fixed_bytes if holding else {},
            holding.sleeping_bytes if holding and _may_sleep(member) else None,
            is_asleep,
        )

    def _learn(self, record: _Record, holding: Holding | None, now: float) -> None:
        revision = record.member.setups.current.revision
        if revision != record.revision:
            record.revision, record.need_bytes, record.can_grow, record.too_little_bytes = revision, None, False, 0
        if record.turn.was_short:
            record.turn.was_short = False
            record.need_bytes, record.too_little_bytes = math.inf, max(record.too_little_bytes, record.granted_bytes)
        if holding:
            record.need_bytes, record.can_grow = holding.need_bytes, holding.can_grow
        if holding and record.active_at == -math.inf:  # it is adopted
            record.active_at = now
        if holding and record.granted_at is not None:
            if not record.is_waking:  # its turns stay as long, since each swap costs both models their prefixes
                record.boot_s = now - record.granted_at
            record.granted_at, record.active_at = None, now

    def _need_bytes(self, record: _Record) -> float:
        """After a boot that was short of memory, the next gets all there is, and later ones more than that had."""
        if record.need_bytes is not None:
            return max(record.need_bytes, record.too_little_bytes * (1 + CLEAR_DIFFERENCE))
        return _guessed_need_bytes(record)

    def _admit(self, record: _Record, held: Mapping[int, Holding], others_could_leave: bool, now: float) -> None:
        """Shrink the neighbours' caches, and let it boot once they have shrunk."""
        neighbours = [other for other in self._records.values() if other is not record and other.places & record.places]
        holders = [other for other in neighbours if other.member.number in held]
        serving = sum(not other.turn.is_asleep for other in holders)
        is_waking = record.turn.is_asleep
        if is_waking:  # it wakes with its smallest cache
            part = 0.0
        elif record.member.setups.current.launcher.has_unified_memory:  # there a cache never outgrows its size at boot
            part = 1.0
        else:  # one that can grow later needs only its smallest size now
            part = 0 if record.can_grow else 1 / (1 + serving)
        own = held.get(record.member.number) if is_waking else None
        need_bytes = self._need_bytes(record) - (min(own.fixed_bytes.values()) if own else 0)
        room = make_room(record.places, held, need_bytes, part)
        is_restart = record.turn.holds_memory  # in its own memory, so the others stay as they are
        if room.grants and not is_restart:
            self._grant(room.grants)
            return
        coming = self._coming(record, neighbours)
        beside = Neighbours(round(room.lendable_bytes), len(coming), round(sum(coming)))
        record.member.parts.board.post(neighbours=beside, granted_tokens=None)
        if record.turn.grant(is_crowded=others_could_leave or room.could_be_more or (is_restart and serving > 0)):
            record.granted_at, record.is_waking = now, is_waking
            record.granted_bytes = room.free_bytes if holders and not is_restart else 0

    def _coming(self, record: _Record, neighbours: Sequence[_Record]) -> list[float]:
        """Return what those need that are yet to boot beside it. Those that start on demand can take turns."""
        absent = [other for other in neighbours if not (other.turn.holds_memory or other.member.ending.done())]
        always = [_guessed_need_bytes(other) for other in absent if not _is_on_demand(other)]
        on_demand = [_guessed_need_bytes(other) for other in absent if _is_on_demand(other)]
        return always if _is_on_demand(record) else always + sorted(on_demand)[-1:]

    def _grant(self, tokens: Mapping[int, int]) -> None:
        for number, granted_tokens in tokens.items():
            self._records[number].member.parts.board.post(granted_tokens=granted_tokens)


def _note_sharing(record: _Record) -> None:
    """A model that has had neighbours stays in the ledger, which lets it take what they have left."""
    board = record.member.parts.board
    shares_memory = record.turn.has_neighbours or (board.snapshot.shares_memory and board.snapshot.history.serving)
    if shares_memory != board.snapshot.shares_memory:
        board.post(shares_memory=shares_memory)


def _want(record: _Record, is_wanted: bool) -> None:
    record.turn.is_wanted = is_wanted
    if (board := record.member.parts.board).snapshot.is_idle == is_wanted:
        board.post(is_idle=not is_wanted)


def _guessed_need_bytes(record: _Record) -> float:
    setup = record.member.setups.current
    ranks_in_a_memory = setup.identity.layout.world_size / max(1, len(record.places))
    pin = setup.boot.request.kv
    return ranks_in_a_memory * (UNMEASURED_WEIGHTS * (setup.launcher.weights_bytes or 0) + ((pin and pin.bytes) or 0))


def _is_on_demand(record: _Record) -> bool:
    return record.member.setups.current.identity.is_on_demand


def _serves(record: _Record) -> bool:
    return record.member.phase is Phase.SERVING and not (record.turn.is_booting or record.turn.leaving_reason)


def _may_sleep(member: Member) -> bool:
    setup = member.setups.current
    return setup.launcher.knows_its_files and (setup.standby is True or _stands_by_if_likely(member))


def _stands_by_if_likely(member: Member) -> bool:
    """On a CPU, its imports would slow the others down."""
    history = member.parts.board.snapshot.history
    may_fail_again = member.follows_failure and not history.has_served
    return member.setups.current.standby is None and history.device == "cuda" and not may_fail_again
