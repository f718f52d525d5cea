import dataclasses

import pytest

from tests.support.samples import GIB, launch_spec
from tidegate.controller.cluster import causes
from tidegate.controller.cluster.kept_weights import decide
from tidegate.controller.config.loading import parse_config
from tidegate.controller.errors import EngineFailure
from tidegate.controller.replica.actions import BootFailed, Failed
from tidegate.controller.replica.retries import after_failed_boot
from tidegate.controller.state.checkpoint import DaemonFailures, History
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import AdapterSource, DaemonView, Layout

FACTS = NodeFacts((), "1", None, 500 * GIB, 400 * GIB, False, None, 100 * GIB, has_weight_daemon=True)
LOADED = dataclasses.replace(FACTS, has_weights=True)
NEW = DaemonFailures()


def keeping(wanted=None, facts=(FACTS, FACTS), past=NEW, **changes):
    return decide(wanted, [launch_spec(**{"device": "cuda", **changes})] * 2, facts, past)


def test_the_daemons_load_anew_unless_every_node_has_the_weights():
    decisions = [keeping(facts=facts) for facts in ((FACTS, FACTS), (LOADED, FACTS), (LOADED, LOADED))]
    assert [(decision.keeps, decision.reloads) for decision in decisions] == [(True, True), (True, True), (True, False)]


@pytest.mark.parametrize(
    ("changes", "why", "on_request"),
    [
        ({"facts": [FACTS, dataclasses.replace(FACTS, has_weight_daemon=False)]}, "has no weight daemon", False),
        ({"engine": "sglang", "engine_args": ("--speculative-algo", "EAGLE")}, "does not take speculation", False),
        ({"engine": "vllm", "engine_args": ("--enable_eplb",)}, "expert rebalancing", False),
        ({"engine": "vllm", "engine_args": ("--load-format", "ipc_cache")}, "chooses a weight cache itself", False),
        ({"engine": "vllm", "engine_args": ("--cpu-offload-gb=20",)}, "offloading", False),
        ({"engine": "sglang", "engine_args": ("--offload-group-size", "4")}, "offloading", False),
        ({"engine": "vllm", "engine_args": ("--weight-transfer-config", "{}")}, "updates of the weights", False),
        ({"engine": "vllm", "engine_args": ("--weight-transfer-config.backend=ipc",)}, "updates of the weights", False),
        ({"layout": Layout(dp=2)}, "data parallel", False),
        ({"past": DaemonFailures("no FP4")}, "failed (no FP4)", False),
        ({"engine_args": ("--load-format=dummy",)}, "not read from anywhere", True),
        ({"layout": Layout(tp=64)}, "small", True),
        ({"facts": [FACTS, dataclasses.replace(FACTS, unified=True)]}, "take memory from the KV cache", True),
        ({"adapters": (AdapterSource("a", "b", b""),)}, "an adapter", True),
    ],
)
def test_why_the_weights_are_not_kept(changes, why, on_request):
    assert not (decision := keeping(**changes)).keeps and why in decision.message
    assert keeping(True, **changes).keeps == on_request


def test_vllm_keeps_them_with_speculation_and_nothing_is_said_where_nobody_asked():
    assert keeping(engine="vllm", engine_args=('--speculative-config={"method": "mtp"}',)).keeps
    assert [(decision.keeps, decision.message) for decision in (keeping(False), keeping(device="cpu"))] == [
        (False, "")
    ] * 2


def test_failed_boots_try_new_weights_then_none_and_then_clear_the_daemon():
    past, tried = NEW, []
    for _ in range(4):
        tried.append(((decision := keeping(facts=[LOADED] * 2, past=past)).keeps, decision.reloads))
        boot = BootFailed(Failed(EngineFailure("no room"), "no room"), "", None, decision.keeps, decision.reloads)
        past = after_failed_boot(History(daemon=past), boot).history.daemon
    assert tried == [(True, False), (True, True), (False, False), (True, False)]


def test_a_daemons_end_names_the_shards_error_and_not_the_launchers():
    output = (
        "ModuleNotFoundError: No module named 'optional'",
        "ValueError: awq is not verified",
        "RuntimeError: Weight cache daemon exited prematurely with code 1",
    )
    message = causes.end_of_daemon(DaemonView(False, "/log", "exited with status 1", output), "rank 1 on b")
    assert message.startswith(
        "the weight daemon of rank 1 on b exited with status 1: ValueError: awq is not verified\n"
    )


def test_a_shard_that_was_killed_is_not_blamed_on_an_earlier_error():
    killed = "ERROR [preload.py:508] Weight cache daemon rank(s) exited during startup (exitcodes=[-9]); shutting down."
    ended = DaemonView(False, "/log", "exited with status 137", ("ImportError: optional", killed))
    assert "137: Weight cache daemon rank(s) exited during startup (exitcodes=[-9])" in causes.end_of_daemon(ended, "a")


@pytest.mark.parametrize(("typed", "meant"), [("no", False), ("On", True), (1, True), ("Auto", None), (None, None)])
def test_the_key_takes_what_people_type_and_leaves_the_key_of_stored_lessons_alone(typed, meant):
    memory = parse_config({"model": "some/model", "memory": {"keep_weights": typed}}).memory
    assert memory.keep_weights is meant
    assert repr(memory) == "Memory(mode='auto', floor=2147483648, limit=None, kv=None, probe=True)"


def test_the_event_says_why_the_weights_load_anew():
    changed = dataclasses.replace(FACTS, reason_to_reload="the image has changed")
    assert keeping(facts=[LOADED, changed]).message.endswith("anew: on 127.0.0.1, the image has changed")
