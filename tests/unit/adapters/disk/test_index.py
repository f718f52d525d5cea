import random

import pytest

from tidegate.adapters.disk.index import BACKOFF_S, Index, Prefill
from tidegate.adapters.disk.orders import Fault, Listing, Orders, Outcome

A, B, C, D, E = KEYS = [bytes([letter]) for letter in b"abcde"]


class TwoRanks:
    def __init__(self, first=(), second=None, capacity=100):
        self.now, self.lines = 0, []
        listings = [Listing(tuple(keys), capacity) for keys in (first, first if second is None else second)]
        self.index = Index(listings, lambda key: 1, self.lines.append, lambda: self.now)

    def finish(self, ticket, *faults):
        for fault in faults or (None, None):
            self.index.record(Outcome(ticket.number, fault))

    def keep(self, keys):
        prefill = Prefill()
        if ticket := self.index.store(prefill, keys):
            self.finish(ticket)
        self.index.vouch(prefill)
        self.index.end(prefill)

    def hits(self):
        return [key for key in KEYS if self.index.has(key)]


def test_at_boot_only_what_every_rank_has_counts():
    disk = TwoRanks([A, B, C], [B, C, D])
    assert disk.hits() == [B, C] and set(disk.index.take_orders().remove) == {A, D}


def test_a_smaller_size_evicts_at_boot():
    disk = TwoRanks([A, B, C], capacity=2)
    assert disk.hits() == [B, C] and disk.index.take_orders() == Orders(remove=(A,))


def test_a_block_counts_once_all_ranks_have_it_and_its_prefill_is_sound():
    disk, prefill = TwoRanks(), Prefill()
    first, second = (disk.index.store(prefill, [key]) for key in (A, B))
    disk.finish(first)
    disk.finish(second, None)
    assert disk.hits() == []
    disk.index.vouch(prefill)
    assert disk.hits() == [A]
    disk.finish(second, None)
    assert disk.hits() == [A, B] and disk.index.take_orders() == Orders(publish=(A, B))


@pytest.mark.parametrize("fault", list(Fault))
def test_a_fault_on_one_rank_removes_the_drafts_of_all(fault):
    disk, prefill = TwoRanks(), Prefill(is_sound=True)
    ticket = disk.index.store(prefill, [A])
    disk.finish(ticket, fault)
    assert not disk.index.has_orders
    disk.finish(ticket, None)
    assert disk.hits() == [] and disk.index.take_orders() == Orders(remove=(A,)) and disk.index.used_bytes == 0


@pytest.mark.parametrize("event", ["void_drafts", "clear"])
def test_a_store_in_flight_is_not_published_after_nan_or_a_flush(event):
    disk = TwoRanks()
    ticket = disk.index.store(Prefill(is_sound=True), [A])
    getattr(disk.index, event)()
    disk.finish(ticket)
    assert disk.hits() == [] and disk.index.take_orders() == Orders(remove=(A,))


def test_nan_in_a_block_takes_the_prefills_later_blocks_along():
    disk, prefill = TwoRanks([A, E]), Prefill(is_sound=True)
    first, second = disk.index.store(prefill, [A, B]), disk.index.store(prefill, [C])
    disk.finish(first, Fault.NAN, None)
    disk.finish(second)
    assert disk.hits() == [E] and disk.index.store(prefill, [D]) is None


def test_the_coldest_prefix_leaves_from_its_end():
    disk = TwoRanks(capacity=4)
    for keys in ([A, B, C], [D], [E]):
        disk.keep(keys)
    assert disk.hits() == [A, B, D, E]


def test_a_prompt_that_is_larger_than_the_disk_keeps_its_start():
    disk = TwoRanks(capacity=3)
    for _ in range(2):
        disk.keep(KEYS)
        assert disk.hits() == [A, B, C]


def test_a_damaged_load_is_withdrawn_and_not_tried_again():
    disk, prefill = TwoRanks([A, B, C]), Prefill()
    disk.finish(disk.index.load(prefill, [A, B]), None, Fault.DISK)
    assert disk.hits() == [C] and not prefill.may_load and len(disk.lines) == 1


def test_a_slow_disk_is_left_alone_for_a_while_and_keeps_its_files():
    disk = TwoRanks([A])
    disk.finish(disk.index.load(Prefill(), [A]), Fault.SLOW, Fault.SLOW)
    disk.finish(disk.index.store(Prefill(), [B]), Fault.SLOW, None)
    assert disk.hits() == [] and disk.index.store(Prefill(), [B]) is None
    disk.now += BACKOFF_S
    assert disk.hits() == [A] and disk.index.store(Prefill(), [B]).keys == (B,)


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_files_match_the_index_and_stay_within_the_size(seed):
    rng, disk = random.Random(seed), TwoRanks(capacity=12)
    files, prefills, answers = set(), [Prefill()], []
    for _ in range(400):
        action, prefill, ticket = rng.randrange(8), rng.choice(prefills[-4:]), None
        if action < 2 and not prefill.is_over:
            ticket = disk.index.store(prefill, [bytes([key]) for key in rng.sample(range(30), 3)])
        elif action < 5 and answers:
            disk.finish(answers.pop(rng.randrange(len(answers))), rng.choice([None] * 12 + list(Fault)))
        elif action == 5:
            prefills.append(Prefill())
        else:
            rng.choice([disk.index.vouch] * 5 + [disk.index.end] * 2 + [disk.index.distrust])(prefill)
        disk.now += BACKOFF_S
        files -= set(disk.index.take_orders().remove)
        if ticket:
            assert files.isdisjoint(ticket.keys)
            files.update(ticket.keys)
            answers += [ticket, ticket]
        assert len(files) == disk.index.used_bytes <= 12
        assert files >= {bytes([key]) for key in range(30) if disk.index.has(bytes([key]))}
