import dataclasses

import pytest

from tests.support.samples import GIB, launch_spec
from tidegate.adapters.protocol.weights import DAMAGE, REFUSAL
from tidegate.controller.cluster.kept_weights import decide
from tidegate.controller.config.loading import parse_config
from tidegate.controller.errors import EngineFailure, Refusal, WrongAnswers
from tidegate.controller.replica.actions import BootFailed, Failed
from tidegate.controller.replica.retries import after_failed_boot, cold
from tidegate.controller.state.checkpoint import History, WeightFailures
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import AdapterSource, Layout

FACTS = NodeFacts((), "1", None, 500 * GIB, 400 * GIB, False, None, 100 * GIB)
HELD = dataclasses.replace(FACTS, has_weights=True)
NEW = WeightFailures()


def keeping(wanted=None, facts=(FACTS, FACTS), past=NEW, **changes):
    return decide(wanted, [launch_spec(**{"device": "cuda", **changes})] * 2, facts, past)


def boots_after(*errors):
    """Return what each launch does, if the agents hold weights and all but the last fail with those errors."""
    history, kinds = History(), []
    for error in (*errors, None):
        weights = keeping(facts=[HELD] * 2, past=history.weights).weights
        kinds.append("adopts" if weights.adopts else "keeps none" if weights.why_not else "loads")
        if error == "serves":
            history = dataclasses.replace(history, weights=dataclasses.replace(history.weights, doubt=""))
        elif error:
            boot = BootFailed(
                Failed(error, str(error)), had_kept_weights=weights.adopts, has_moved_weights=kinds[-1] == "loads"
            )
            history = after_failed_boot(history, boot).history
    return kinds


def test_all_ranks_load_unless_every_node_holds_the_weights():
    decisions = [keeping(facts=facts) for facts in ((FACTS, FACTS), (HELD, FACTS), (HELD, HELD))]
    assert [(decision.weights.why_not, decision.weights.adopts) for decision in decisions] == [
        ("", False),
        ("", False),
        ("", True),
    ]
    assert [bool(decision.message) for decision in decisions] == [False, True, False]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"engine": "vllm", "engine_args": ("--enable_eplb",)}, "expert rebalancing"),
        ({"engine": "vllm", "engine_args": ("--load-format", "ipc_cache")}, "chooses a weight cache itself"),
        ({"engine": "vllm", "engine_args": ("--cpu-offload-gb=20",)}, "offloading"),
        ({"engine": "sglang", "engine_args": ("--offload-group-size", "4")}, "offloading"),
        ({"engine": "vllm", "engine_args": ("--weight-transfer-config.backend=ipc",)}, "updates of the weights"),
        ({"layout": Layout(dp=2)}, "data parallel"),
        ({"past": WeightFailures("no FP4")}, "failed (no FP4)"),
    ],
)
def test_why_the_weights_are_not_kept_even_on_request(changes, why):
    assert why in keeping(**changes).weights.why_not and why in keeping(True, **changes).weights.why_not


@pytest.mark.parametrize(
    "changes",
    [
        {"engine": "sglang", "engine_args": ("--speculative-algo", "EAGLE")},
        {"engine_args": ("--load-format=dummy",)},
        {"facts": [FACTS, dataclasses.replace(FACTS, unified=True)]},
        {"adapters": (AdapterSource("a", "b", b""),)},
    ],
)
def test_on_a_gpu_they_are_kept_with_nothing_set(changes):
    assert keeping(**changes).weights.why_not == ""


def test_on_a_cpu_they_are_kept_only_on_request_and_nowhere_against_it():
    decisions = keeping(device="cpu"), keeping(True, device="cpu"), keeping(False)
    assert [not decision.weights.why_not for decision in decisions] == [False, True, False]


def test_failed_boots_try_new_weights_then_none_and_then_blame_something_else():
    assert boots_after(*[EngineFailure("no room")] * 3) == ["adopts", "loads", "keeps none", "loads"]


@pytest.mark.parametrize(
    ("error", "boot"),
    [
        (EngineFailure("a download that broke off", precedes_keeping=True), {"has_moved_weights": True}),
        (Refusal("the context does not fit"), {"has_moved_weights": True}),
        (Refusal("memory.kv does not fit"), {"had_kept_weights": True}),
    ],
)
def test_a_failure_that_keeping_cannot_have_caused_gets_no_second_try(error, boot):
    retry = after_failed_boot(History(), BootFailed(Failed(error, str(error)), **boot))
    assert (retry.change, retry.history.weights) == ("", NEW)


def test_a_rank_may_refuse_them_once_for_damage_and_not_twice():
    refused = EngineFailure(f"rank 1: {REFUSAL}: a no longer matches its checksum")
    assert boots_after(refused, "serves", refused) == ["adopts", "loads", "adopts", "keeps none"]


@pytest.mark.parametrize(("reason", "doubt"), [("a was 1, and is 2", ""), (f"a {DAMAGE}", "the weights were damaged")])
def test_a_refusal_costs_the_kept_cache_only_if_the_weights_are_damaged(reason, doubt):
    failed = Failed(EngineFailure(f"rank 1: {REFUSAL}: {reason}"), "gist")
    retry = after_failed_boot(History(), BootFailed(failed, had_kept_weights=True, had_kept_cache=True))
    assert (retry.change, retry.history.cache.doubt) == ("the weights loaded anew", doubt)


def test_the_last_try_after_wrong_answers_has_nothing_of_kept_weights():
    assert boots_after(WrongAnswers("NaN")) == ["adopts", "loads"]
    assert boots_after(EngineFailure("no room"), WrongAnswers("NaN")) == ["adopts", "loads", "keeps none"]


def test_a_cold_restart_loads_them_anew():
    decision = keeping(facts=[HELD] * 2, past=cold(History()).weights)
    assert not decision.weights.adopts and decision.message.endswith("the operator has asked to keep nothing")


@pytest.mark.parametrize(("typed", "meant"), [("no", False), ("On", True), (1, True), ("Auto", None), (None, None)])
def test_the_key_takes_what_people_type_and_leaves_the_key_of_stored_lessons_alone(typed, meant):
    memory = parse_config({"model": "some/model", "memory": {"keep_weights": typed}}).memory
    assert memory.keep_weights is meant
    assert repr(memory) == "Memory(mode='auto', floor=2147483648, limit=None, kv=None, probe=True)"


def test_the_event_says_why_the_weights_load_anew():
    changed = dataclasses.replace(HELD, reason_to_reload="the image has changed")
    assert keeping(facts=[HELD, changed]).message.endswith("anew: on 127.0.0.1, the image has changed")
