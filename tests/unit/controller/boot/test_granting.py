"""Which mode and levers a launch gets, from the operator's mode, the layout and what the build lacks."""

import pytest
import yaml

from tests.support.samples import GIB
from tidegate.adapters.domain.cache import Addresses
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.patching.survey import lacks_of
from tidegate.adapters.protocol.levers import GUARDING, MANAGING, SCHEDULING, Lever
from tidegate.adapters.protocol.messages import Capabilities, Confirmation, Hello, Lack, decode, encode
from tidegate.adapters.sglang import targets as sglang
from tidegate.adapters.vllm import targets as vllm
from tidegate.controller.boot import granting
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.wiring import boot_settings
from tidegate.controller.state.snapshot import Engine

USES = {"sglang": sglang.USES, "vllm": vllm.USES}


@pytest.fixture
def settings(model_folder, tmp_path):
    def made(device="cuda", **config):
        (path := tmp_path / "c.yaml").write_text(yaml.safe_dump({"model": str(model_folder), **config}))
        return boot_settings(examine(Source(str(path))).require_sound(), device)

    return made


def decide(settings, *broken, misfits=()):
    """Only the second rank's build lacks those adapters."""
    lacks = lacks_of({name: f"{name} is missing" for name in broken}, USES[settings.engine.name])
    hellos = {0: Hello(0, 1, "0.1", ()), 1: Hello(1, 2, "0.1", (), tuple(Lack(*lack) for lack in lacks.items()))}
    return granting.decide(settings, hellos, dict(misfits))


def test_a_whole_build_is_managed_by_default_with_nothing_to_say(settings):
    agreed = decide(settings("cpu"))
    assert (agreed.mode, agreed.levers, agreed.budgets, Engine(capabilities=agreed).notes) == (
        "manage",
        MANAGING,
        True,
        [],
    )
    assert decode(encode(agreed)) == agreed


@pytest.mark.parametrize(
    ("engine", "broken", "lost"),
    [
        ("sglang", "kv", set()),
        ("sglang", "probe", set()),
        ("sglang", "chunks", {"holds", "ordering"}),
        ("vllm", "chunks", {"chunks", "holds", *SCHEDULING}),
        ("vllm", "knobs", {"knobs", "chunks", "holds", *SCHEDULING}),
        ("sglang", "release", {"release"}),
    ],
)
def test_a_missing_hook_costs_a_guarded_engine_only_its_own_levers(settings, engine, broken, lost):
    agreed = decide(settings(engine=engine), broken)
    assert (agreed.mode, set(agreed.levers), agreed.budgets) == ("guard", set(GUARDING) - lost, False)
    assert Engine(capabilities=agreed).notes[1].endswith(f": {broken} is missing")
    with pytest.raises(Refusal, match=rf"(?s)manage cannot be had on {engine} 0.1.*{broken} is missing"):
        decide(settings(engine=engine, memory={"mode": "manage"}), broken)


def test_manage_does_without_a_probe_that_is_off_and_without_an_indexers_hook(settings):
    agreed = decide(settings("cpu", memory={"mode": "manage", "probe": False}), "probe", "logits", "ceiling")
    assert (agreed.mode, set(MANAGING) - set(agreed.levers), agreed.off) == ("manage", {"probe", "logits"}, ())


def test_a_build_or_a_cache_that_cannot_be_resized_costs_only_that_lever(settings):
    managed, reading = settings("cpu", memory={"mode": "manage"}), Reading("host", "h", 1, 1, 0, 0)
    resizable, windowed = (
        Confirmation(reading, 9, 9, 9, 1, False, *rest) for rest in ((Addresses(99, 1),), (None, "odd"))
    )
    assert granting.for_cache(decide(managed), {0: resizable, 1: resizable}).levers == MANAGING
    for agreed, why in [
        (decide(managed, "resize"), "resize is missing"),
        (granting.for_cache(decide(managed), {0: resizable, 1: windowed}), "odd"),
    ]:
        assert (agreed.mode, set(MANAGING) - set(agreed.levers)) == ("manage", {"resize"})
        assert Engine(capabilities=agreed).notes == [f"no resize: {why}"]


@pytest.mark.parametrize(
    ("engine", "flags", "notes"),
    [
        ("vllm", "--long_prefill_token_threshold=1024", ["no pauses: your --long-prefill-token-threshold decides"]),
        ("vllm", "--scheduling-policy fcfs", ["no ordering: your --scheduling-policy decides"]),
        ("vllm", "--scheduling-policy priority", []),
        ("sglang", "--schedule-policy lpm", ["no ordering: your --schedule-policy decides"]),
        ("sglang", "--prefill-decode-interval 4", ["no sharing: your --prefill-decode-interval decides"]),
        ("sglang", "--enable-priority-scheduling --enable-mixed-chunk", []),
    ],
)
def test_the_operators_scheduling_flags_win_and_the_notes_say_so(settings, engine, flags, notes):
    agreed = decide(settings(engine=engine, engine_args=flags, memory={"mode": "manage"}))
    assert Engine(capabilities=agreed).notes == notes and len(agreed.levers) == len(MANAGING) - len(notes)


def test_a_logits_budget_that_has_no_hook_is_refused_only_by_manage(settings):
    stated = {"prefill": {"max_logits_bytes": "1GiB"}}
    configured = settings(**stated)
    (warning,) = granting.warnings(configured, decide(configured, "logits"))
    assert warning.startswith("prefill.max_logits_bytes is not applied")
    assert decide(settings(**stated, memory={"mode": "guard"})).logits_bytes == GIB
    with pytest.raises(Refusal, match="no logits"):
        decide(settings(**stated, memory={"mode": "manage"}), "logits")


@pytest.mark.parametrize(("broken", "budgets", "levers"), [((), True, ("probe",)), (("kv",), False, ())])
def test_observe_works_on_any_build(settings, broken, budgets, levers):
    agreed = decide(settings(memory={"mode": "observe"}), *broken)
    assert (agreed.mode, agreed.budgets, agreed.levers) == ("observe", budgets, levers)


def test_a_build_whose_managed_boot_has_failed_is_guarded(settings):
    agreed = decide(settings(), misfits={Lever.RESIZE: "TypeError: rows", Lever.KV: "AttributeError: pool"})
    assert agreed.levers == GUARDING and "AttributeError: pool" in Engine(capabilities=agreed).notes[-1]


@pytest.mark.parametrize("mode", ["auto", "manage"])
def test_a_build_that_failed_to_make_a_resizable_cache_loses_only_that_lever(settings, mode):
    agreed = decide(settings(memory={"mode": mode}), misfits={Lever.RESIZE: "TypeError: rows"})
    assert (agreed.mode, set(MANAGING) - set(agreed.levers)) == ("manage", {Lever.RESIZE})
    assert "TypeError: rows" in Engine(capabilities=agreed).notes[-1]


@pytest.mark.parametrize(
    ("config", "lost"),
    [
        ({"engine": "vllm", "parallel": {"pp": 2}}, {"holds", *SCHEDULING}),
        ({"engine": "vllm", "parallel": {"dp": 2}, "engine_args": "--gpu-memory-utilization 0.9 -ep"}, {"holds"}),
        ({"parallel": {"dp": 2}}, {"holds"}),
        ({"parallel": {"pp": 2}, "engine_args": "--mem-fraction-static 0.9"}, {"holds", "chunks", *SCHEDULING}),
        ({"parallel": {"tp": 2, "dp": 2}, "engine_args": "--enable-dp-attention"}, {"holds", "chunks", *SCHEDULING}),
    ],
)
def test_pipeline_and_data_parallel_layouts_are_guarded_and_keep_their_own_sizing_flags(settings, config, lost):
    agreed = decide(settings(**config))
    assert (agreed.mode, set(agreed.levers)) == ("guard", set(GUARDING) - lost)
    with pytest.raises(Refusal, match="manage cannot be had"):
        settings(**config, memory={"mode": "manage"})


@pytest.mark.parametrize(
    ("engine", "pin", "passed"),
    [
        ("sglang", "8k tokens", (8192, None)),
        ("vllm", "1GiB", (None, GIB)),
        ("sglang", "1GiB", (None, None)),
        ("vllm", "8k tokens", (None, None)),
    ],
)
def test_a_guarded_engine_gets_the_kv_pin_or_the_operator_a_warning(settings, engine, pin, passed):
    configured = settings(engine=engine, memory={"mode": "guard", "kv": pin})
    agreed = decide(configured)
    assert (agreed.kv_tokens, agreed.kv_bytes) == passed and bool(list(granting.warnings(configured, agreed))) != any(
        passed
    )


def test_cpu_ranks_share_their_host_and_leave_most_of_it_unless_told_otherwise(settings):
    def share(**memory):
        return decide(settings("cpu", parallel={"dp": 2}, memory=memory)).share

    assert (share(), share(limit="8GiB"), decide(settings(parallel={"dp": 2})).share) == (1 / 8, 1 / 2, 1)


@pytest.mark.parametrize(("free_gib", "floor_bytes"), [(3, 2 * GIB), (1, GIB // 2), (0, 0)])
def test_an_engine_that_leaves_less_than_the_floor_still_has_room_for_steps(free_gib, floor_bytes):
    readings = {n: Reading("cuda", str(n), 80 * GIB, gib * GIB, GIB, GIB) for n, gib in enumerate((20, free_gib))}
    assert granting.after_warm_up(Capabilities("guard", floor_bytes=2 * GIB), readings).floor_bytes == floor_bytes


def test_a_guarded_engine_that_has_cut_a_stated_context_down_to_its_cache_is_refused(settings):
    guarded = settings(max_context_tokens=1024, memory={"mode": "guard"})
    granting.require_context(guarded, decide(guarded), 1024, 1023)
    with pytest.raises(Refusal, match="a KV cache of only 512 tokens, which cannot hold 1,024"):
        granting.require_context(guarded, decide(guarded), 512, 511)


@pytest.mark.parametrize(
    ("engine", "flag"), [("sglang", "--mem-fraction-static=0.5"), ("vllm", "--gpu_memory_utilization=0.5")]
)
def test_a_fraction_that_is_stated_in_two_ways_is_refused(settings, engine, flag):
    with pytest.raises(Refusal, match=r"memory: fraction is the engine's --[a-z-]+; take that out of engine_args"):
        settings(engine=engine, engine_args=[flag], memory={"mode": "guard", "fraction": 0.4})
