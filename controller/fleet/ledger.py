"""The models' common ledger: what their caches could lately have had, and the grants that follow."""

import collections
import math
from collections.abc import Collection, Mapping

from tidegate.controller.cluster.seating import Place
from tidegate.controller.fleet import dividing, holdings
from tidegate.controller.fleet.holdings import Holding
from tidegate.controller.tuning.backoff import LEAST_WAIT_S

DIVIDE_EVERY_S = 0.5  # the ranks report twice in that


class Ledger:
    """It follows lasting changes. Each model's own tuner answers a sudden shortage, within its grant."""

    def __init__(self) -> None:
        self._capacities: dict[Place, collections.deque[tuple[float, float]]] = {}  # each with its time
        self._present_tokens: dict[int, int] = {}
        self._divided_at = -math.inf

    def grants(
        self, held: Mapping[int, Holding], sharing: Collection[int], frozen: Collection[Place], now: float
    ) -> dict[int, int]:
        """Return new grants for those of `sharing` that have no part in a `frozen` memory."""
        for place in frozen:
            self._capacities.pop(place, None)
        if now < self._divided_at + DIVIDE_EVERY_S:
            return {}
        self._divided_at = now
        self._note_capacities(held, frozen, now)
        caches = holdings.caches_of(held)
        movable = {
            number: cache
            for number, cache in caches.items()
            if number in sharing and cache.token_bytes.keys() <= self._capacities.keys()
        }
        staying = {number: cache for number, cache in caches.items() if number not in movable}
        sizes = {number: max(cache.present_tokens, cache.granted_tokens) for number, cache in staying.items()}
        staying_bytes = dividing.taken_bytes(staying, sizes)
        lately = {
            place: [size_bytes - staying_bytes.get(place, 0) for _, size_bytes in capacities]
            for place, capacities in self._capacities.items()
        }
        sure_bytes, most_bytes = ({place: pick(sizes) for place, sizes in lately.items()} for pick in (min, max))
        return dividing.divide(movable, sure_bytes, most_bytes)

    def _note_capacities(self, held: Mapping[int, Holding], frozen: Collection[Place], now: float) -> None:
        """None is noted just after a resize, since the readings of two models may be from either side of it."""
        caches = holdings.caches_of(held)
        resized = [
            cache for number, cache in caches.items() if self._present_tokens.get(number) != cache.present_tokens
        ]
        in_doubt = {*frozen, *(place for cache in resized for place in cache.token_bytes)}
        self._present_tokens = {number: cache.present_tokens for number, cache in caches.items()}
        capacity_bytes = holdings.capacity_bytes(held)
        self._capacities = {place: lately for place, lately in self._capacities.items() if place in capacity_bytes}
        for place in capacity_bytes.keys() - in_doubt:
            lately = self._capacities.setdefault(place, collections.deque())
            lately.append((now, capacity_bytes[place]))
            while lately[0][0] < now - LEAST_WAIT_S:
                lately.popleft()
