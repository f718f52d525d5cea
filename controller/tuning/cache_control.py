"""The size of one generation's KV cache: its bounds, the tuner's choice, and what the ranks have made of it."""

import dataclasses
from collections.abc import Mapping

from boltons.cacheutils import LRI

from tidegate.adapters.protocol.messages import CacheState, Loan
from tidegate.controller.budget import rooms
from tidegate.controller.budget.ledger import whole_pages
from tidegate.controller.budget.rooms import FULL
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.snapshot import CacheView
from tidegate.controller.tuning.cache_policy import CacheBounds, CacheTuner, fall_back, size_cache
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule
from tidegate.controller.tuning.knobs import Range
from tidegate.controller.tuning.policy import Readings

States = Mapping[int, CacheState]  # by rank
REMEMBERED_SIZES = 256  # more than the ticks for which a reading counts as fresh


class CacheControl:
    def __init__(self, booted: Booted) -> None:
        budget, costs = booted.budget, {rank: offer.kv for rank, offer in booted.offers.items()}
        reserves = {rank: own.reserve for rank, own in booted.confirmations.items() if own.reserve}
        assert budget is not None
        self._cost = max(costs.values(), key=lambda cost: cost.page_tokens)
        needed_tokens = booted.context_tokens + max(cost.spare_tokens for cost in costs.values())
        least_tokens = min(budget.kv_tokens, whole_pages(needed_tokens, self._cost))
        per_token = {rank: reserve.bytes_per_token for rank, reserve in reserves.items()}
        self._bounds = CacheBounds(budget.kv_tokens, least_tokens, self._cost.page_tokens, per_token)
        reserved_tokens = min(reserve.most_tokens for reserve in reserves.values())
        self._most_tokens = rooms.within_fraction(reserved_tokens, budget, booted.offers)
        offered_tokens = min(self._most_tokens, rooms.most_kv_tokens(budget, booted.offers, with_transient=False))
        note = "the least holds one request of the full context, and the most leaves the steps their room"
        if any(rank.is_limited_by_fraction for rank in budget.ranks):
            note = "the least holds one request of the full context, and the most is what memory.fraction allows"
        self.sizes = Range(least_tokens, offered_tokens, note=note)
        self.pinned_in_config = budget.pinned
        self._has_room_to_spare = any(rank.item("left_to_host").bytes for rank in budget.ranks)
        self._tuner, self._loans = CacheTuner(budget.kv_tokens), 0
        self._roundings: dict[int, LRI[int, int]] = {rank: LRI(REMEMBERED_SIZES) for rank in costs}

    def kv_tokens(self, pinned_tokens: int | None) -> int:
        return whole_pages(pinned_tokens, self._cost) if pinned_tokens else self._tuner.kv_tokens

    @property
    def boot_tokens(self) -> int:
        return self._bounds.boot_tokens

    def start_from(self, kv_tokens: int) -> None:
        """The tuner takes over a cache of that size."""
        self._tuner = CacheTuner(min(kv_tokens, self.boot_tokens))

    def loan(self, schedule: ChunkSchedule) -> Loan | None:
        return self._possible_loan(schedule, self._tuner.spare_tokens) if self._tuner.lent else None

    def tick(self, readings: Readings, now: float, schedule: ChunkSchedule, states: States, version: int) -> str | None:
        """Returns why the size has moved. `version` is above that of all earlier knobs."""
        before = self._tuner
        if before.lent and any(state.recalled == self._loans for state in states.values()):
            self._tuner = fall_back(before, now, before.kv_tokens)
            return "prompts need their room"
        may_lend = self._possible_loan(schedule) is not None
        readings = _as_if_returned(self._with_details(readings, states), states)
        self._tuner, reason = size_cache(before, now, readings, schedule.needs, self._bounds, may_lend)
        self._loans = version if self._tuner.lent > before.lent else self._loans
        return reason

    def refused(self, now: float, states: States) -> None:
        """The ranks have not grown to the tuner's size."""
        self._tuner = fall_back(self._tuner, now, min(self._tuner.kv_tokens, *(s.kv_tokens for s in states.values())))

    def after_resize(self, readings: Readings, states: States, kv_tokens: int) -> Readings:
        """What they will be once the ranks have given up what they can, so that no step waits for that memory."""
        ranks = dict(self._with_details(readings, states).ranks)
        for rank in ranks.keys() & states.keys():
            state = states[rank]
            in_use_tokens = state.kv_tokens if state.busy else max(0, state.kv_tokens - state.wanted_tokens)
            left_tokens = min(state.kv_tokens, kv_tokens + in_use_tokens)
            headroom_bytes = self._bounds.headroom_bytes(rank, ranks[rank], left_tokens)
            ranks[rank] = dataclasses.replace(ranks[rank], headroom_bytes=headroom_bytes)
        return dataclasses.replace(readings, ranks=ranks)

    def view(self, pinned: bool) -> CacheView:
        return CacheView(self.sizes.low, self.sizes.high, self.boot_tokens, pinned)

    def _possible_loan(self, schedule: ChunkSchedule, spare_tokens: int = 0) -> Loan | None:
        if self._has_room_to_spare or (short := schedule.for_short_prompts) is None:
            return None
        (eighths, limit), bounds = short, self._bounds
        more = (need.room_bytes / bounds.bytes_per_token[rank] for rank, need in schedule.needs.items())
        kv_tokens = min(self._most_tokens, bounds.boot_tokens + int(min(more) * (FULL - eighths) / FULL))
        if kv_tokens - bounds.boot_tokens < bounds.least_loan_tokens:
            return None
        kv_tokens = min(self._most_tokens, kv_tokens + min(spare_tokens, bounds.freed_tokens(schedule.needs)))
        return Loan(self._loans, bounds.rounded_down(kv_tokens), limit.prefix_tokens, limit.chunk_tokens)

    def _with_details(self, readings: Readings, states: States) -> Readings:
        """Those that the metrics do not have. A reading may be of an earlier size."""
        ranks = dict(readings.ranks)
        for rank in ranks.keys() & states.keys():
            memory, state, roundings = ranks[rank], states[rank], self._roundings[rank]
            roundings[state.kv_tokens] = state.rounding_bytes
            ranks[rank] = dataclasses.replace(
                memory,
                uncounted_bytes=state.pinned_bytes * (memory.headroom_bytes < 0),
                rounding_bytes=roundings.get(memory.kv_tokens, 0),
            )
        return dataclasses.replace(readings, ranks=ranks)


def _as_if_returned(readings: Readings, states: States) -> Readings:
    """Count what a shrink did not return as headroom, or the cache would shrink again and again for one shortage."""
    ranks = dict(readings.ranks)
    for rank in ranks.keys() & states.keys():
        headroom_bytes = ranks[rank].headroom_bytes + states[rank].unreturned_bytes
        ranks[rank] = dataclasses.replace(ranks[rank], headroom_bytes=headroom_bytes)
    return dataclasses.replace(readings, ranks=ranks)
