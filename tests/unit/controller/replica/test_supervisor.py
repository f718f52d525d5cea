"""The supervisor's decisions, with faults as test data."""

from dataclasses import replace

import pytest

from tests.support.world import PATIENCE_S
from tidegate.adapters.protocol.weights import DAMAGE, REFUSAL
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.errors import EngineFailure, Lost, Refusal, Stalled, WrongAnswers
from tidegate.controller.replica import supervisor
from tidegate.controller.replica.actions import BootFailed, CutShort, Done, Failed, Observation, Silent, Unfit
from tidegate.controller.state.checkpoint import History

OK, DIED, LOST = Done(), Failed(EngineFailure("rank 1 ended"), "rank 1 ended"), Failed(Lost("it is lost"), "it is lost")
RAN_OUT = BootFailed(Failed(EngineFailure("no room", out_of_memory=True), "no room"), str(Precautions(512)))
RESTART, STOP = Observation(CutShort(), 0, restart=True), Observation(CutShort(), 0, stop=True)
APPLY = Observation(Done(), 0, change=True)
SERVING = History("cuda", 1, has_served=True, serving=True)


def play(*script, history=None, every_s=1):
    """Returns the names of the actions that follow, and the last state."""
    state, names = supervisor.begin(history or History("cuda"), PATIENCE_S), []
    for number, seen in enumerate(script):
        seen = seen if isinstance(seen, Observation) else Observation(seen, 0)
        state = supervisor.step(state, replace(seen, now=number * every_s))
        names.append(type(state.action).__name__)
    return " ".join(names), state


@pytest.mark.parametrize(
    ("script", "actions"),
    [
        ([OK, OK, OK], "Launch Announce Watch"),
        ([Unfit(Refusal("no GPU"))], "ShutDown"),
        ([OK, DIED], "Launch ShutDown"),
        ([OK, LOST, OK, OK, OK], "Launch EndEngine Prepare Launch Announce"),
        ([OK, RAN_OUT, OK, OK, OK], "Launch EndEngine Prepare Launch Announce"),
        ([OK, RESTART, OK, OK], "Launch EndEngine Prepare Launch"),
        ([OK, STOP], "Launch ShutDown"),
    ],
    ids=["it boots", "a bad node", "it dies", "a lost worker", "it runs out", "restart", "stop"],
)
def test_a_first_boot(script, actions):
    assert play(*script)[0] == actions


@pytest.mark.parametrize(
    ("fault", "actions"),
    [
        ([DIED, OK, OK], "EndEngine Prepare Launch"),
        ([DIED, OK, OK, DIED, OK, RESTART], "EndEngine Prepare Launch EndEngine Wait Prepare"),
        ([DIED, OK, Unfit(Refusal("a port is taken")), OK], "EndEngine Prepare Wait Prepare"),
        ([RESTART, OK], "Drain Prepare"),
        ([STOP, STOP], "Drain ShutDown"),
    ],
    ids=["it dies", "restart cuts the back-off", "a bad node is waited for", "restart", "stop"],
)
def test_an_adopted_engine(fault, actions):
    assert play(OK, OK, *fault, history=SERVING)[0] == f"Announce Watch {actions}"


@pytest.mark.parametrize(
    ("trial", "actions", "cause"),
    [
        ([OK, OK], "Launch Announce", None),
        ([OK, replace(RESTART, outcome=OK)], "Launch Announce", None),
        ([OK, RAN_OUT, OK, OK, OK], "Launch EndEngine Prepare Launch Announce", None),
        ([OK, DIED], "Launch Revert", "rank 1 ended"),
        ([Unfit(Refusal("no such image"))], "Revert", "no such image"),
        ([OK, RESTART], "Launch Revert", "the operator has aborted it"),
        ([*[OK, RAN_OUT, OK] * 4, OK, RAN_OUT], "Launch EndEngine Prepare " * 4 + "Launch Revert", "no room"),
    ],
    ids=["it boots", "restart comes late", "at its second try", "it dies", "a bad node", "restart", "it never fits"],
)
def test_a_new_config_serves_or_is_given_up_at_its_first_failure(trial, actions, cause):
    names, state = play(OK, OK, APPLY, APPLY, OK, *trial, history=replace(SERVING, failures=3))
    assert names == f"Announce Watch Drain Switch Prepare {actions}" and getattr(state.action, "cause", None) == cause
    assert (state.history.on_trial, state.history.failures, sum(state.history.restarts.values())) == (False, 0, 1)


def test_a_new_config_cuts_a_back_off_short_and_a_new_controller_ends_its_trial():
    names, state = play(OK, OK, DIED, APPLY, history=replace(SERVING, failures=5))
    assert names == "Announce Watch EndEngine Switch"
    successor = supervisor.begin(state.history, PATIENCE_S)
    assert type(successor.action).__name__ == "Revert" and not successor.history.on_trial


@pytest.mark.parametrize("engine_answers", [True, None])
@pytest.mark.parametrize(("before", "action"), [([], "Adopt"), ([OK, OK], "Watch")])
def test_silence_is_not_death(before, action, engine_answers):
    names, state = play(*before, *[Silent("worker 1 is quiet", engine_answers)] * 100, history=SERVING, every_s=60)
    assert set(names.split()[len(before) :]) == {action} and state.history == SERVING


def test_an_engine_that_does_not_answer_behind_a_silent_worker_is_given_up_after_a_while():
    dark, lit = Silent("worker 0 is quiet", False), Silent("worker 0 is quiet", True)
    assert "EndEngine" not in play(OK, OK, *[dark] * PATIENCE_S, lit, *[dark] * PATIENCE_S, history=SERVING)[0]
    _, state = play(OK, OK, *[dark] * (PATIENCE_S + 1), history=SERVING)
    assert state.history.restarts["lost"] == 1 and "the engine does not answer either" in state.action.detail


def test_a_first_boot_is_given_up_with_its_cause_after_a_few_tries():
    assert play(*[OK, RAN_OUT, OK] * 4, OK, RAN_OUT)[1].action.error is RAN_OUT.failure.error
    assert play(OK, LOST, OK, OK, LOST, OK, OK, OK, LOST)[1].action.error is LOST.error


def test_the_back_off_grows_to_a_bound_and_starts_over_after_ten_good_minutes():
    assert [supervisor.back_off_s(n) for n in (1, 2, 3, 7, 8, 10_000)] == [0, 5, 10, 160, 300, 300]
    shaky = replace(SERVING, failures=5)
    assert [play(OK, OK, OK, DIED, history=shaky, every_s=s)[1].action.wait_s for s in (1, 400)] == [80, 0]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (EngineFailure("rank 1: its process (pid 7) ended\n  a warning that it might run out of memory"), "died"),
        (EngineFailure("rank 1: its process (pid 7) ended", out_of_memory=True), "out_of_memory"),
        (EngineFailure("rank 1: MemoryError"), "out_of_memory"),
        (Lost("the worker is lost", out_of_memory=True), "out_of_memory"),
        (Lost("the worker is lost"), "lost"),
        (Stalled("it has made no progress"), "stalled"),
    ],
)
def test_a_failure_is_counted_under_its_cause(error, cause):
    history = play(OK, OK, Failed(error, "gist"), history=SERVING)[1].history
    assert history.restarts[cause] == sum(history.restarts.values()) == 1 and history.incidents[-1].cause == cause


def test_a_try_with_kept_weights_leaves_a_boot_all_its_others():
    refused = BootFailed(DIED, has_moved_weights=True)
    tries = [step for failure in (refused, *[RAN_OUT] * 4, refused) for step in (OK, failure, OK)]
    assert play(*tries, OK, OK)[0].endswith("Launch Announce")
    assert play(*tries, OK, RAN_OUT)[0].endswith("Launch ShutDown")


def test_relaunches_for_memory_use_up_none_of_the_tries_for_a_lost_worker_and_bring_no_back_off():
    names, state = play(*[OK, RAN_OUT, OK] * 2, OK, LOST)
    assert names.endswith("Launch EndEngine") and state.action.wait_s == 0
    assert play(*[OK, RAN_OUT, OK] * 2, OK, LOST, OK, OK, LOST, OK, OK, OK, OK)[0].endswith("Launch Announce")


def test_earlier_deaths_use_up_none_of_a_boots_relaunches():
    names, state = play(OK, OK, DIED, RESTART, OK, RAN_OUT, history=replace(SERVING, failures=6))
    assert names.endswith("Launch EndEngine") and state.action.detail.startswith("launching again with chunks")


BESIDE_KEPT_CACHE = BootFailed(RAN_OUT.failure, had_kept_cache=True)


@pytest.mark.parametrize(
    ("script", "doubt", "failure"),
    [
        ([DIED], "", ""),
        ([RAN_OUT.failure], "ran out of memory", ""),
        ([Failed(WrongAnswers("NaN"), "NaN")], "wrong answers", ""),
        ([DIED, OK, OK, BootFailed(DIED, had_kept_cache=True)], "a boot has failed", ""),
        ([DIED, OK, OK, BESIDE_KEPT_CACHE, OK, OK, OK], "", "no room"),
        ([DIED, OK, OK, BESIDE_KEPT_CACHE, OK, OK, BootFailed(DIED)], "a boot has failed", ""),
    ],
    ids=["it dies", "it runs out", "NaN", "the boot dies", "only a cold boot fits", "a cold boot fails too"],
)
def test_what_speaks_against_the_kept_cache(script, doubt, failure):
    cache = play(OK, OK, *script, history=SERVING)[1].history.cache
    assert doubt in cache.doubt and bool(doubt) == bool(cache.doubt) and cache.failure == failure


def test_a_boot_that_fails_beside_the_kept_cache_is_launched_again_at_once():
    assert play(OK, OK, DIED, OK, OK, BESIDE_KEPT_CACHE, OK, history=SERVING)[0].endswith("Launch EndEngine Prepare")


@pytest.mark.parametrize(("takes_over", "wait_s"), [(False, 5), (True, 0)])
def test_a_second_failure_has_no_wait_if_a_full_standby_is_to_take_over(takes_over, wait_s):
    _, state = play(OK, OK, Observation(DIED, 0, takes_over=takes_over), history=replace(SERVING, failures=1))
    assert state.action.wait_s == wait_s


def test_a_launch_is_prepared_anew_if_the_standby_fails_or_the_operator_asks_meanwhile():
    for seen in (CutShort(), Observation(OK, 0, restart=True, cold=True)):
        names, state = play(OK, OK, DIED, OK, seen, OK, history=SERVING)
        assert names.endswith("EndEngine Prepare Prepare Launch") and state.history.generation == 2


@pytest.mark.parametrize(("reason", "cache_doubt"), [("a was 1", ""), (f"a {DAMAGE}", "the weights were damaged")])
def test_what_a_standby_has_refused_is_not_tried_again_even_by_another_controller(reason, cache_doubt):
    refusal = Failed(EngineFailure(f"{REFUSAL}: {reason}"), "gist")
    names, state = play(OK, OK, Observation(OK, 0, standbys_refusal=refusal), history=SERVING)
    assert names == "Announce Watch Watch"
    history = play(OK, OK, DIED, OK, history=state.history)[1].history
    assert (history.weights.doubt, history.cache.doubt) == ("a rank has refused them", cache_doubt)
