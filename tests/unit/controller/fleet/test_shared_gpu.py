"""Two models on one modelled GPU: the real ledger above their real tuners, governors and resizers."""

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB
from tests.support.simulation import TOKEN_BYTES
from tidegate.controller.budget import claims
from tidegate.controller.budget.neighbours import Neighbours, shared_context_tokens
from tidegate.controller.fleet import holdings
from tidegate.controller.fleet.dividing import Appetite
from tidegate.controller.fleet.ledger import Ledger
from tidegate.controller.fleet.making_room import make_room
from tidegate.controller.state.checkpoint import Devices

SEAT, GPU = (Devices("node", ("0",)),), ("node", "0")
TOTAL_GIB, CONTEXT_TOKENS = 40, 32768


class SharedGpu:
    def __init__(self, monkeypatch):
        self.models, self.appetites, self._ledger, self._now = {}, {}, Ledger(), 0
        self._monkeypatch, self.least_available_bytes = monkeypatch, TOTAL_GIB * GIB

    def boot(self, number):
        """The others make room, and it sizes its cache by what they leave."""
        while (room := make_room([GPU], self._holdings(), 8 * GIB, part=1 / 2)).grants:
            self._follow(room.grants)
        address_tokens = claims.address_tokens
        total_gib = min(TOTAL_GIB, room.free_bytes / GIB + 2)
        with self._monkeypatch.context() as patch:
            patch.setattr(claims, "address_tokens", lambda *given: address_tokens(*given, round(room.lendable_bytes)))
            model = self.models[number] = ResizingSimulation(CONTEXT_TOKENS, total_gib)
        model.gpu.total = TOTAL_GIB * GIB
        self._follow({})

    def run(self, seconds, **appetites):
        self.appetites = {int(name[1:]): appetite for name, appetite in appetites.items()}
        for _ in range(2 * seconds):
            self._now += 0.5
            self._follow(self._ledger.grants(self._holdings(), self.models, (), self._now))
        return [model.kv_tokens for model in self.models.values()]

    def _follow(self, grants):
        for number, model in self.models.items():
            if number in grants:
                model.board.post(granted_tokens=grants[number])
            model.gpu.outside = sum(other.gpu.usage()[0] for other in self.models.values() if other is not model)
            model.tick()
            if self.appetites.get(number) is Appetite.HUNGRY:
                assert model.step(CONTEXT_TOKENS - 2048, CONTEXT_TOKENS) == 2048
            self.least_available_bytes = min(self.least_available_bytes, model.gpu.read().available_bytes)

    def _holdings(self):
        return {
            number: holdings.holding_of(model.board.snapshot, SEAT, self.appetites.get(number, Appetite.IDLE))
            for number, model in self.models.items()
        }


@pytest.fixture
def gpu(monkeypatch):
    gpu = SharedGpu(monkeypatch)
    gpu.boot(0)
    return gpu


def test_under_alternating_load_each_cache_takes_all_but_the_others_context_and_the_floor_holds(gpu):
    gpu.boot(1)
    even_tokens = sum(gpu.run(10)) / 2
    for _ in range(3):
        first, second = gpu.run(4, m0=Appetite.HUNGRY)
        assert first > 1.8 * even_tokens and second == CONTEXT_TOKENS
        first, second = gpu.run(4, m1=Appetite.HUNGRY)
        assert second > 1.8 * even_tokens and first == CONTEXT_TOKENS
    assert gpu.run(4, m0=Appetite.HUNGRY, m1=Appetite.HUNGRY) == pytest.approx([even_tokens] * 2, rel=0.05)
    assert gpu.least_available_bytes >= 2 * GIB
    assert not [event for model in gpu.models.values() for event in model.events() if "above the floor" in event]


def test_a_model_alone_keeps_its_cache_and_one_that_is_left_alone_takes_all(gpu):
    alone_tokens = gpu.models[0].kv_tokens
    assert gpu.run(10, m0=Appetite.HUNGRY) == [alone_tokens]
    gpu.boot(1)
    del gpu.models[0]
    assert gpu.run(10) == pytest.approx([alone_tokens], rel=0.02)


def test_an_open_context_leaves_the_coming_models_one_as_long():
    budget = ResizingSimulation(1 << 19, TOTAL_GIB).budget
    assert shared_context_tokens(budget, Neighbours()) == budget.context_tokens
    tokens = shared_context_tokens(budget, Neighbours(coming=1, coming_bytes=8 * GIB))
    assert 2 * tokens * TOKEN_BYTES + 8 * GIB == pytest.approx(budget.kv_tokens * TOKEN_BYTES, rel=0.001)
    assert shared_context_tokens(budget, Neighbours(coming=1, coming_bytes=99 * GIB)) == budget.context_tokens
