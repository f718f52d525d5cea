"""The sizes that one generation's KV cache can have, and the size that it has."""

from collections.abc import Mapping
from dataclasses import replace

from tidegate.adapters.domain.cache import CacheState
from tidegate.controller.budget import claims
from tidegate.controller.budget.ledger import usual_margin_bytes, whole_pages
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.snapshot import CacheView
from tidegate.controller.tuning.knobs import Range
from tidegate.controller.tuning.rule import Cache, RankMemory, Readings

States = Mapping[int, CacheState]  # by rank


class CacheControl:
    def __init__(self, booted: Booted) -> None:
        budget, costs = booted.budget, [offer.kv for offer in booted.offers.values()]
        addresses = [confirmed.addresses for confirmed in booted.confirmations.values() if confirmed.addresses]
        assert budget is not None
        self.boot_tokens, self.pinned_in_config = budget.kv_tokens, budget.pinned
        self.full_tokens = self.boot_tokens  # where models share a memory, it is what this one is granted
        self._cost = max(costs, key=lambda cost: cost.page_tokens)
        self._bytes_per_token = min(reserved.bytes_per_token for reserved in addresses)
        self._granule_bytes = max(reserved.granule_bytes for reserved in addresses)
        self._offered_bytes = min(rank.kv_bytes + rank.sum_of("left_to_host") for rank in budget.ranks)
        self._margin_bytes = usual_margin_bytes(budget.ranks[0].total_bytes)

        needed_tokens = booted.context_tokens + max(cost.spare_tokens for cost in costs)
        least_tokens = min(budget.kv_tokens, whole_pages(needed_tokens, self._cost))
        offered_tokens = claims.most_kv_tokens(budget, booted.offers)
        note = "the least holds one request of the full context, and the most leaves the steps their reserve"
        if any(rank.is_limited_by_fraction for rank in budget.ranks):
            note = "the least holds one request of the full context, and the most is what memory.fraction allows"
        address_tokens = min(ranks.most_tokens for ranks in addresses)
        self.sizes = Range(least_tokens, min(offered_tokens, address_tokens), note=note)
        self._most_granted_tokens = min(
            address_tokens, claims.most_granted_tokens(budget, booted.offers) or address_tokens
        )

    def grant(self, kv_tokens: int) -> None:
        """Make that the full size, within the bounds."""
        in_pages = min(kv_tokens, self._most_granted_tokens) // self._cost.page_tokens * self._cost.page_tokens
        self.full_tokens = max(self.sizes.low, in_pages)

    def from_full_size(self, readings: Readings) -> Readings:
        """The ranks count what they have returned from the size at boot."""
        if self.full_tokens == self.boot_tokens:
            return readings

        def shifted(ranks: Mapping[int, RankMemory]) -> dict[int, RankMemory]:
            return {
                rank: replace(memory, returned_bytes=memory.returned_bytes - self._lent_bytes)
                for rank, memory in ranks.items()
            }

        # Prometheus has them from before the last grant, and never under 0.
        return replace(readings, ranks=shifted(readings.ranks), scraped={})

    @property
    def _lent_bytes(self) -> int:
        return round((self.boot_tokens - self.full_tokens) * self._bytes_per_token)

    @property
    def can_give_bytes(self) -> int:
        """What the tuner may take from it for the steps."""
        if self.pinned_in_config:
            return 0
        return max(0, round((self.boot_tokens - self.sizes.low) * self._bytes_per_token) - self._granule_bytes)

    def beside(self, standby_bytes: int) -> int:
        """Return the largest size that leaves so much of the ranks' offers to a standby."""
        if not standby_bytes:
            return max(self.sizes.high, self.full_tokens)
        pages = (self._offered_bytes - standby_bytes) / self._bytes_per_token // self._cost.page_tokens
        return max(self.sizes.low, int(pages) * self._cost.page_tokens)

    def in_pages(self, kv_tokens: int) -> int:
        return whole_pages(kv_tokens, self._cost)

    def for_rule(self, states: States) -> Cache:
        ranks = list(states.values()) or [CacheState(self.boot_tokens, self.boot_tokens)]
        return Cache(
            self.full_tokens,
            self.sizes.low,
            self._cost.page_tokens,
            self._bytes_per_token,
            self._granule_bytes,
            self._margin_bytes,
            present_tokens=max(state.kv_tokens for state in ranks),
            wanted_tokens=max(state.wanted_tokens for state in ranks),
            is_busy=any(state.busy for state in ranks),
            returned_bytes=min(state.returned_bytes for state in ranks) - self._lent_bytes,
            unreturned_bytes=max(state.unreturned_bytes for state in ranks),
        )

    def view(self, pinned: bool) -> CacheView:
        return CacheView(
            self.sizes.low, self.sizes.high, self.boot_tokens, pinned, self._most_granted_tokens, self._bytes_per_token
        )
