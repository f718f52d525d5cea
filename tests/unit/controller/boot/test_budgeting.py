"""Whole boots from the loaded weights on, and what each leaves to the next. One scripted rank stands in for a GPU."""

import dataclasses

import pytest

from tests.support.samples import GIB, MIB, board, confirmation, launch_spec, offer, reading
from tidegate.adapters.domain.steps import Measurement, Probed, Reach
from tidegate.adapters.protocol.messages import Capabilities, Hello, Loaded, NextStep, Probing
from tidegate.controller.boot.budgeting import Budgeting
from tidegate.controller.boot.settings import Carryover
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.processes.wiring import boot_settings
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.state.snapshot import Engine
from tidegate.workers.spec import Origin

CONTEXT_TOKENS, CHUNK_TOKENS = 8192, 2048


@dataclasses.dataclass
class ScriptedRank:
    """It also stands in for the barrier."""

    build: str = "first"
    peak_mib: int = 1449  # of a whole chunk
    available_gib: float = 40
    warm_up_bytes: int = 0
    neighbour_bytes: int = 0  # taken during warm-up
    compile_s: float = 0  # for each shape, the first time

    def __post_init__(self):
        self.steps, self._answer = [], None
        self._script = self._questions()

    def enter(self, phase, detail):
        pass

    def answer(self, message):
        self._answer = message

    def gather(self, kind, unless=None):
        question = next(self._script)
        assert isinstance(question, kind)
        return {0: question}

    def _questions(self):
        memory = reading(self.available_gib)
        while True:
            yield Probing(memory, Reach(CONTEXT_TOKENS, 16, 1), tuple(self.steps))
            if not isinstance(self._answer, NextStep):
                break
            self._run(self._answer.shape)
        made = offer(memory, context_tokens=CONTEXT_TOKENS, probed=Probed(tuple(self.steps), 1, 0))
        yield made
        yield confirmation(made, self._answer.kv_tokens, self.warm_up_bytes, self.neighbour_bytes)

    def _run(self, shape):
        size_bytes = self.peak_mib * MIB * shape.chunk_tokens // CHUNK_TOKENS
        is_new = all(step.shape != shape for step in self.steps)
        self.steps.append(Measurement(shape, size_bytes, size_bytes, 0.01 + (self.compile_s if is_new else 0)))


@pytest.fixture
def boot(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    settings = boot_settings(examine(Source(str(model_folder))), "cuda")

    def run(rank, serves=True, is_cold=False):
        specs = [launch_spec(origin=Origin({"the engine's build": rank.build}, ()))]
        carryover = Carryover(profiles=Profiles(tmp_path), is_cold=is_cold, specs=specs)
        (posted := board()).post(engine=Engine({0: Hello(0, 1, "1", ())}))
        loaded = {0: Loaded(reading(rank.available_gib), CHUNK_TOKENS)}
        budgeting = Budgeting(settings, carryover, posted, rank, Capabilities(), loaded)
        budget = budgeting.run((None,)).budget
        if serves:
            budgeting.store_profile()
        return budget

    return run


def item_mib(budget, name):
    return budget.ranks[0].item(name).bytes // MIB


def test_a_later_boot_only_checks_the_profile_and_sizes_the_cache_from_what_is_free_now(boot):
    first = boot(probing := ScriptedRank())
    later = boot(checking := ScriptedRank(available_gib=30))
    assert len(checking.steps) == 3 < len(probing.steps)
    assert first.ranks[0].kv_bytes - later.ranks[0].kv_bytes == 10 * GIB


def test_a_later_boot_whose_kernels_are_gone_compiles_them_for_every_chunk_size(boot):
    boot(ScriptedRank())
    budget = boot(compiling := ScriptedRank(compile_s=20))
    assert {step.shape.chunk_tokens for step in compiling.steps} == set(budget.chunk_sizes)


@pytest.mark.parametrize("build", ["another", "first"])
def test_another_builds_steps_are_measured_even_if_its_fingerprint_is_the_same(boot, build):
    boot(ScriptedRank(peak_mib=1449))
    assert item_mib(boot(ScriptedRank(build, peak_mib=2411)), "transient") == 2411


def test_only_a_cold_boot_lowers_a_profile(boot):
    boot(ScriptedRank(peak_mib=2411))
    budgets = [boot(ScriptedRank(peak_mib=1449), is_cold=is_cold) for is_cold in (False, True, False)]
    assert [item_mib(budget, "transient") for budget in budgets] == [2411, 1449, 1449]


def test_what_a_neighbour_takes_during_warm_up_costs_the_next_boot_nothing(boot):
    first = boot(ScriptedRank(warm_up_bytes=50 * MIB, neighbour_bytes=round(8.7 * GIB)))
    later = boot(ScriptedRank(warm_up_bytes=50 * MIB))
    assert item_mib(later, "graphs") == 50 and first.ranks[0].kv_bytes - later.ranks[0].kv_bytes == 50 * MIB


@pytest.mark.parametrize("is_cold", [False, True])
def test_a_boot_that_never_serves_lowers_nothing_that_the_last_good_one_has_measured(boot, is_cold):
    boot(ScriptedRank(peak_mib=2411, warm_up_bytes=150 * MIB))
    good = boot(ScriptedRank(peak_mib=2411, warm_up_bytes=150 * MIB))
    boot(ScriptedRank(peak_mib=1449, warm_up_bytes=10 * MIB), serves=False, is_cold=is_cold)
    assert boot(ScriptedRank(peak_mib=2411, warm_up_bytes=150 * MIB)) == good
