"""The supervisor: from what the last action found to the next action. Pure; `runner` carries the actions out."""

from dataclasses import dataclass, replace

from tidegate.controller.replica import retries
from tidegate.controller.replica.actions import (
    Action,
    Adopt,
    Announce,
    BootFailed,
    CutShort,
    Done,
    Drain,
    EndEngine,
    Failed,
    Launch,
    Leaking,
    MaySleep,
    Observation,
    Prepare,
    Rest,
    Revert,
    ShutDown,
    Silent,
    Sleep,
    Switch,
    Unfit,
    Unwanted,
    Wait,
    Watch,
)
from tidegate.controller.state.checkpoint import History
from tidegate.controller.state.incidents import LEAK, OPERATOR, WRONG_ANSWERS, Incident

MAX_BACK_OFF_S = 300
STABLE_S = 600  # after serving this long, the next failure counts as a first one
RECHECK_S = 10
FIRST_BOOT_TRIES = 3  # where a worker was lost
KEPT_INCIDENTS = 5


@dataclass(frozen=True)
class Supervisor:
    """`history` is to be checkpointed before `action` starts."""

    history: History
    action: Action
    patience_s: float  # with an engine that does not answer, behind a worker that does not either
    serving_since: float = 0
    unanswered_since: float | None = None


def begin(history: History, patience_s: float) -> Supervisor:
    if history.on_trial:
        return _reverted(Supervisor(history, Prepare(), patience_s), "the controller has ended during its boot")
    return Supervisor(history, Adopt() if history.serving else Prepare(), patience_s)


def step(state: Supervisor, seen: Observation) -> Supervisor:
    if seen.standbys_refusal:
        state = replace(state, history=retries.after_refusal(state.history, seen.standbys_refusal))
    if seen.cold and not state.history.on_trial:
        state = replace(state, history=retries.cold(state.history))
    history = state.history
    outcome = seen.outcome
    if seen.stop:
        drains = history.serving and not isinstance(outcome, Failed)
        return _end(state, Drain(stopping=True) if drains else ShutDown())
    if isinstance(outcome, BootFailed):
        retry = retries.after_failed_boot(history, outcome)
        history = retry.history
        state = replace(state, history=history)
        if not retry.change:
            return _after_failure(state, seen, outcome.failure)
        if not (seen.change or seen.restart):
            return replace(
                state, action=EndEngine(f"launching again with {retry.change}", warning=outcome.failure.gist)
            )
    if isinstance(outcome, Failed):
        return _after_failure(state, seen, outcome)
    if seen.change and history.serving:
        return _end(_counted(state, OPERATOR), Drain(stopping=False))
    if seen.change:
        return replace(state, history=replace(retries.afresh(history), on_trial=True), action=Switch())
    has_booted = isinstance(state.action, Launch) and isinstance(outcome, Done)
    if history.on_trial and not has_booted and (seen.restart or isinstance(outcome, Unfit)):
        return _reverted(state, str(outcome.error) if isinstance(outcome, Unfit) else "the operator has aborted it")
    if seen.restart and not history.on_trial and (history.serving or isinstance(state.action, Launch | Sleep)):
        aborted = EndEngine("the boot is aborted, as the operator asked")
        return _end(_counted(state, OPERATOR), Drain(stopping=False) if history.serving else aborted)
    if seen.leaving_reason and history.serving:
        return _end(state, Drain(stopping=False, reason=seen.leaving_reason, gives_way=True))
    match state.action, outcome:
        case (Launch(), CutShort()) if seen.leaving_reason:
            return replace(state, action=EndEngine(f"ending this launch: {seen.leaving_reason}"))
        case (Drain(), MaySleep()) if not seen.restart:
            return replace(state, action=Sleep())
        case (Sleep(), Done()):
            return Supervisor(replace(history, serving=True), Announce(first=False), state.patience_s, seen.now)
        case (Sleep(), CutShort()):
            return replace(state, action=EndEngine(f"ending the sleeping engine: {seen.leaving_reason}"))
        case (Prepare(), Unwanted()):
            return replace(state, action=Rest())
        case (Adopt() | Watch(), Silent() as silent):
            return _in_silence(state, seen, silent)
        case (Watch(), Leaking() as leaking):
            return _end(_counted(state, LEAK), Drain(stopping=False, reason=leaking.description))
        case (Adopt(), Done()):  # doubts that have arisen while it served are for the next launch
            return Supervisor(history, Announce(first=False), state.patience_s, seen.now)
        case (Launch(), Done()):
            return Supervisor(_served(history), Announce(first=not history.has_served), state.patience_s, seen.now)
        case (Announce() | Watch(), _):
            return _in_service(state, seen.now - state.serving_since)
        case (Prepare(), CutShort()):
            return state
        case (Prepare(), Done()) if seen.restart:  # files may have changed since, or it is to keep nothing
            return state
        case (Prepare(), Done()):
            return replace(state, history=replace(history, generation=history.generation + 1), action=Launch())
        case (Prepare(), Unfit() as unfit):  # once it has run, a cluster that is not fit for a launch is waited for
            waiting = Wait(RECHECK_S, f"cannot launch yet: {unfit.error}")
            return replace(state, action=waiting if history.generation else ShutDown(unfit.error))
        case (EndEngine(wait_s=wait_s), _) if wait_s and not seen.restart:
            return replace(state, action=Wait(wait_s))
        case (EndEngine() | Drain() | Switch() | Revert() | Wait() | Rest(), _):
            return replace(state, action=Prepare())
    raise AssertionError(f"{outcome} is no outcome of {state.action}")


def back_off_s(failures: int) -> float:
    """Return the wait after that many failures in a row. The first launch is at once."""
    return 0 if failures <= 1 else min(MAX_BACK_OFF_S, 5 << min(failures - 2, 16))


def _served(history: History) -> History:
    failures = history.failures if history.has_served and not history.on_trial else 0
    history = replace(history, relaunches=0, lost_boots=0, wrong_boots=0, cache=replace(history.cache, doubt=""))
    booted = replace(history, weights=replace(history.weights, doubt=""), is_cold=False)
    return replace(booted, serving=True, has_served=True, failures=failures, on_trial=False)


def _in_service(state: Supervisor, served_s: float) -> Supervisor:
    history = replace(state.history, failures=0) if served_s > STABLE_S else state.history
    return replace(state, history=history, action=Watch(), unanswered_since=None)


def _in_silence(state: Supervisor, seen: Observation, silent: Silent) -> Supervisor:
    """Silence is not death. Only an engine that was asked, and for long did not answer either, is given up."""
    if silent.engine_answers is not False:
        return replace(state, unanswered_since=None)
    if state.unanswered_since is None:
        return replace(state, unanswered_since=seen.now)
    if seen.now - state.unanswered_since < state.patience_s:
        return state
    return _after_failure(state, seen, silent.as_failure())


def _after_failure(state: Supervisor, seen: Observation, failure: Failed) -> Supervisor:
    """A first boot that fails is a mistake to be mended, unless the cluster was to blame."""
    history = replace(state.history, failures=state.history.failures + 1)
    if not history.has_served:
        history = replace(history, lost_boots=history.lost_boots + 1)
        if not failure.worker_lost or history.lost_boots >= FIRST_BOOT_TRIES:
            return _end(state, ShutDown(failure.error))
    incident = Incident(seen.time, history.generation, failure.cause, failure.gist, seen.ranks)
    history = replace(history, incidents=(*history.incidents, incident)[-KEPT_INCIDENTS:])
    if failure.cause == WRONG_ANSWERS:  # the kept weights may be what is damaged
        history = retries.doubting_weights(history, "the last generation gave wrong answers")
        history = retries.doubting_cache(history, "the last generation gave wrong answers")
    if failure.ran_out:
        history = retries.doubting_cache(history, "the last generation ran out of memory")
    if history.on_trial:
        return _reverted(replace(state, history=history), str(failure.error))
    if failure.cause == WRONG_ANSWERS and retries.gives_up(history) and not seen.is_needed:
        return _end(replace(state, history=history), ShutDown(failure.error))
    wait_s = 0 if seen.restart or seen.takes_over else back_off_s(history.failures)
    detail = f"{failure.gist}; launching again"
    if wait_s:
        detail += f" in {wait_s:g} s"
    report = "\n".join([str(incident), *str(failure.error).splitlines()[1:]])
    end = EndEngine(detail, wait_s, failure=report, doubles_margin=history.serving and failure.ran_out)
    return _end(_counted(replace(state, history=history), failure.cause), end)


def _reverted(state: Supervisor, cause: str) -> Supervisor:
    """Go back to the old config, against which the new one's failures do not count."""
    return _end(replace(state, history=replace(retries.afresh(state.history), on_trial=False)), Revert(cause))


def _counted(state: Supervisor, cause: str) -> Supervisor:
    restarts = state.history.restarts
    return replace(state, history=replace(state.history, restarts={**restarts, cause: restarts[cause] + 1}))


def _end(state: Supervisor, action: Action) -> Supervisor:
    return replace(state, history=replace(state.history, serving=False), action=action, unanswered_since=None)
