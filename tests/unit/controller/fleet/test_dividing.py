"""The division of one memory among the models' KV caches."""

import dataclasses
import random

import pytest

from tidegate.controller.fleet.dividing import Appetite, Cache, divide, taken_bytes
from tidegate.controller.fleet.holdings import Holding
from tidegate.controller.fleet.ledger import Ledger

GPU, OTHER_GPU = ("node", "0"), ("node", "1")
IDLE, BUSY, HUNGRY = Appetite


def cache(tokens, appetite=IDLE, places=(GPU,), token_bytes=1000, most_tokens=10_000):
    return Cache(dict.fromkeys(places, token_bytes), 100, most_tokens, tokens, tokens, appetite)


def settled(caches, capacity):
    """The sizes once each cache has followed its grants."""
    caches = dict(enumerate(caches))
    for _ in range(5):
        granted = divide(caches, capacity, capacity)
        caches = {
            n: dataclasses.replace(c, present_tokens=granted[n], granted_tokens=granted[n]) for n, c in caches.items()
        }
    return [cache.present_tokens for cache in caches.values()]


@pytest.mark.parametrize(
    ("caches", "sizes"),
    [
        ([cache(500, HUNGRY), cache(500)], [900, 100]),
        ([cache(100, HUNGRY), cache(900)], [900, 100]),
        ([cache(100, HUNGRY), cache(900, HUNGRY)], [500, 500]),
        ([cache(100, HUNGRY), cache(900, BUSY)], [500, 500]),
        ([cache(700, HUNGRY), cache(300, BUSY)], [700, 300]),
        ([cache(300, BUSY), cache(700)], [300, 700]),  # no prefixes go for a model that needs no more
        ([cache(300, HUNGRY, most_tokens=400), cache(700)], [400, 600]),
        ([cache(100, HUNGRY, token_bytes=2000), cache(800)], [450, 100]),
        ([cache(100), cache(100)], [500, 500]),
    ],
)
def test_an_idle_models_cache_goes_to_one_that_needs_it(caches, sizes):
    assert settled(caches, {GPU: 1_000_000}) == sizes


def test_a_cache_grows_only_once_the_other_has_shrunk():
    caches, capacity = {0: cache(100, HUNGRY), 1: cache(900)}, {GPU: 1_000_000}
    assert divide(caches, capacity, capacity) == {0: 100, 1: 100}
    caches[1] = dataclasses.replace(caches[1], granted_tokens=100, present_tokens=600)
    assert divide(caches, capacity, capacity) == {0: 400, 1: 100}


def test_a_model_on_two_gpus_is_bound_by_the_fuller_one():
    caches = [cache(100, HUNGRY, (GPU, OTHER_GPU)), cache(400, BUSY, (OTHER_GPU,))]
    assert settled(caches, {GPU: 1_000_000, OTHER_GPU: 1_000_000}) == [600, 400]


def test_a_shortage_comes_out_of_the_idle_cache_first():
    assert settled([cache(500, BUSY), cache(500)], {GPU: 700_000}) == [500, 200]


@pytest.mark.parametrize("seed", range(10))
def test_no_grant_takes_memory_that_is_not_there_and_all_come_to_rest(seed):
    rng = random.Random(seed)
    for _ in range(40):
        caches = {
            number: cache(
                rng.randint(100, 3000),
                rng.choice(list(Appetite)),
                rng.sample([GPU, OTHER_GPU], rng.randint(1, 2)),
                rng.choice([250, 1000, 1536.5]),
                rng.randint(3000, 9000),
            )
            for number in range(rng.randint(1, 5))
        }
        capacity = {place: rng.randint(800_000, 9_000_000) for place in (GPU, OTHER_GPU)}
        before = taken_bytes(caches, {number: cache.present_tokens for number, cache in caches.items()})
        granted = divide(caches, capacity, capacity)
        at_most = taken_bytes(caches, {n: max(granted[n], cache.present_tokens) for n, cache in caches.items()})
        assert all(size <= max(capacity[place], before[place]) for place, size in at_most.items())
        assert all(cache.least_tokens <= granted[number] <= cache.most_tokens for number, cache in caches.items())
        sizes = settled(caches.values(), capacity)
        assert all(
            size <= capacity[place] * 1.02 for place, size in taken_bytes(caches, dict(enumerate(sizes))).items()
        )
        at_rest = [
            dataclasses.replace(c, present_tokens=n, granted_tokens=n)
            for c, n in zip(caches.values(), sizes, strict=True)
        ]
        assert settled(at_rest, capacity) == sizes


def test_the_ledger_follows_a_lasting_change_of_the_free_memory_and_no_passing_one():
    ledger, sizes = Ledger(), set()

    def look(now, free_bytes, frozen=()):
        held = {0: Holding({GPU: (0, free_bytes)}, {GPU: 0}, {GPU: 0}, cache(1000), True)}
        return ledger.grants(held, [0], frozen, now).get(0, 1000)

    for second in range(20):
        sizes.add(look(second, [0, 0, 300_000, -300_000][second % 4]))
    assert sizes == {1000}
    assert [look(second, -300_000) for second in range(20, 30)][-1] == 700
    assert [look(second, 300_000, [GPU]) for second in range(30, 40)][-1] == 1000
