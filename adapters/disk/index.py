"""The scheduler's index of the blocks on disk.

A block enters it once every rank has written it and its request has got a token without NaN. The least recently used
blocks leave it when room is short.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tidegate.adapters.disk.orders import Fault, Key, Listing, Orders, Outcome, Ticket

BACKOFF_S = 30  # without reads after a slow one, and without writes after a slow or failed one


@dataclass(eq=False)
class Prefill:
    """One pass of a request over its prompt. A request that is preempted makes another."""

    tokens: int = 0
    may_load: bool = True
    may_store: bool = True
    is_sound: bool = False  # it has given a token without NaN
    is_over: bool = False
    keys: dict[Key, None] = field(default_factory=dict)  # all that it has loaded or offered, from the start on


@dataclass(eq=False)
class _Transfer:
    ticket: Ticket
    prefill: Prefill
    is_load: bool
    waiting_ranks: int
    is_void: bool = False


class Index:
    def __init__(
        self,
        listings: Sequence[Listing],
        size_of: Callable[[Key], int],
        log: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`listings` has one for each rank, and `size_of` gives the bytes of a block's file on one rank."""
        self._ranks = len(listings)
        self._capacity_bytes = min(listing.capacity_bytes for listing in listings)
        self._size_of = size_of
        self._log = log
        self._clock = clock
        self._numbers = itertools.count()
        self._transfers: dict[int, _Transfer] = {}
        self._drafts: set[Key] = set()
        self._reads_resume_at = self._writes_resume_at = clock()
        on_all_ranks = set(listings[0].keys).intersection(*(listing.keys for listing in listings))
        self._published = OrderedDict.fromkeys(key for key in listings[0].keys if key in on_all_ranks)
        self._to_publish: list[Key] = []
        self._to_remove = list({key for listing in listings for key in listing.keys} - on_all_ranks)
        self.used_bytes = sum(map(size_of, self._published))  # on each rank, with the drafts
        self._make_room(0, Prefill())

    def __len__(self) -> int:
        return len(self._published)

    def has(self, key: Key) -> bool:
        return key in self._published and self._clock() >= self._reads_resume_at

    def use(self, prefill: Prefill, keys: Sequence[Key]) -> None:
        """Note that those blocks belong to the prefill's prefix."""
        for key in keys:  # a load may have skipped the start of the prompt, which is then offered in order
            prefill.keys.pop(key, None)
            prefill.keys[key] = None
        self._touch(keys)

    def load(self, prefill: Prefill, keys: Sequence[Key]) -> Ticket:
        self.use(prefill, keys)
        return self._issue(prefill, keys, is_load=True)

    def store(self, prefill: Prefill, keys: Sequence[Key]) -> Ticket | None:
        """Return a ticket for those of the blocks that are to be written, in their order."""
        self.use(prefill, keys)
        if not prefill.may_store or self._clock() < self._writes_resume_at:
            return None
        new_keys = []
        for key in keys:
            if key in self._published or key in self._drafts:
                continue
            if not self._make_room(self._size_of(key), prefill):
                prefill.may_store = False
                break
            self._drafts.add(key)
            self.used_bytes += self._size_of(key)
            new_keys.append(key)
        return self._issue(prefill, new_keys, is_load=False) if new_keys else None

    def record(self, outcome: Outcome) -> None:
        """Take one rank's outcome. One fault is enough to void a ticket."""
        transfer = self._transfers[outcome.number]
        transfer.waiting_ranks -= 1
        if outcome.fault is not None:
            self._on_fault(transfer, outcome.fault, outcome.detail)
        self._settle([transfer])

    def vouch(self, prefill: Prefill) -> None:
        """Note that the prefill has given a token, and that none of its steps had NaN."""
        prefill.is_sound = True
        self._settle_all_of(prefill)

    def end(self, prefill: Prefill) -> None:
        """Note that the request has finished, or starts over."""
        prefill.is_over = True
        self._settle_all_of(prefill)

    def distrust(self, prefill: Prefill) -> None:
        """Drop every block that the prefill has used or written, since it has met NaN."""
        prefill.may_load = prefill.may_store = False
        self._withdraw(prefill.keys)
        self._void(transfer for transfer in self._transfers.values() if transfer.prefill is prefill)

    def void_drafts(self) -> None:
        """Publish nothing of what has been written or ordered so far."""
        self._void(self._transfers.values())

    def clear(self) -> None:
        """Forget all blocks. The caller has the ranks discard their files."""
        self.used_bytes -= sum(map(self._size_of, self._published))
        self._published.clear()
        self._to_publish.clear()
        self.void_drafts()

    @property
    def has_orders(self) -> bool:
        return bool(self._to_publish or self._to_remove)

    def take_orders(self) -> Orders:
        orders = Orders(tuple(self._to_publish), tuple(self._to_remove))
        self._to_publish, self._to_remove = [], []
        return orders

    def _issue(self, prefill: Prefill, keys: Sequence[Key], is_load: bool) -> Ticket:
        ticket = Ticket(next(self._numbers), tuple(keys))
        self._transfers[ticket.number] = _Transfer(ticket, prefill, is_load, self._ranks)
        return ticket

    def _on_fault(self, transfer: _Transfer, fault: Fault, detail: str) -> None:
        is_news = not transfer.is_void and fault != Fault.DROPPED
        transfer.is_void = True
        if transfer.is_load:
            transfer.prefill.may_load = False
        if fault == Fault.NAN:
            self.distrust(transfer.prefill)
        elif transfer.is_load and fault == Fault.DISK:
            self._withdraw(transfer.ticket.keys)
        elif transfer.is_load and fault == Fault.SLOW:
            self._reads_resume_at = self._clock() + BACKOFF_S
        elif fault != Fault.DROPPED:
            is_news = is_news and self._clock() >= self._writes_resume_at
            self._writes_resume_at = self._clock() + BACKOFF_S
        if is_news:
            consequence = "a prefix is computed anew" if transfer.is_load else "a prefix is not written"
            self._log(f"{consequence}: {detail or fault}")

    def _void(self, transfers: Iterable[_Transfer]) -> None:
        stores = [transfer for transfer in transfers if not transfer.is_load]
        for transfer in stores:
            transfer.is_void = True
        self._settle(stores)

    def _settle_all_of(self, prefill: Prefill) -> None:
        self._settle([transfer for transfer in self._transfers.values() if transfer.prefill is prefill])
        self._touch(reversed(prefill.keys))

    def _settle(self, transfers: Iterable[_Transfer]) -> None:
        """Close the transfers whose fate is known. No draft is removed before all ranks are done with it."""
        for transfer in transfers:
            prefill, keys = transfer.prefill, transfer.ticket.keys
            is_decided = transfer.is_load or transfer.is_void or prefill.is_sound or prefill.is_over
            if transfer.waiting_ranks or not is_decided:
                continue
            if self._transfers.pop(transfer.ticket.number, None) is None or transfer.is_load:
                continue
            self._drafts.difference_update(keys)
            if prefill.is_sound and not transfer.is_void:
                self._published.update(dict.fromkeys(keys))
                self._to_publish += keys
                self._touch_if_complete(prefill)
            else:
                self.used_bytes -= sum(map(self._size_of, keys))
                self._to_remove += keys

    def _touch_if_complete(self, prefill: Prefill) -> None:
        """Have a prefix leave from its end, because a block is of no use without those before it."""
        if not any(transfer.prefill is prefill for transfer in self._transfers.values()):
            self._touch(reversed(prefill.keys))

    def _touch(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key in self._published:
                self._published.move_to_end(key)

    def _make_room(self, size_bytes: int, prefill: Prefill) -> bool:
        """Evict until so much more fits, but nothing of the prefill's own prefix."""
        while self.used_bytes + size_bytes > self._capacity_bytes:
            coldest = next(iter(self._published), None)
            if coldest is None or coldest in prefill.keys:
                return False
            self._withdraw([coldest])
        return True

    def _withdraw(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key in self._published:
                del self._published[key]
                self.used_bytes -= self._size_of(key)
                self._to_remove.append(key)
