"""Decide whether a boot that has failed is launched again at once, and with what. Pure."""

from dataclasses import dataclass, replace

from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.weights import DAMAGE, REFUSAL
from tidegate.controller.replica.actions import BootFailed, Failed
from tidegate.controller.state.checkpoint import CacheFailures, History, WeightFailures
from tidegate.controller.state.incidents import WRONG_ANSWERS

MAX_RELAUNCHES = 4  # of a boot that ran out of memory, or met a build whose insides differ
MAX_REFUSALS = 2  # of kept weights: the first may be damage, and the second is a habit of the model's


@dataclass(frozen=True)
class Retry:
    history: History
    change: str  # what the next launch will have; empty if nothing would get it further


def after_failed_boot(history: History, boot: BootFailed) -> Retry:
    failure = boot.failure
    if boot.had_kept_weights and REFUSAL in str(failure.error):
        return Retry(after_refusal(history, failure), "the weights loaded anew")
    history = doubting_cache(history, "a boot has failed since it was kept")
    if failure.cause == WRONG_ANSWERS:
        history = doubting_weights(replace(history, wrong_boots=history.wrong_boots + 1), "a boot gave wrong answers")
        if boot.has_moved_weights:
            history = _keeping_no_weights(history, failure.gist)
        return Retry(history, "" if gives_up(history) else "the weights loaded anew")
    if boot.precautions:
        return _counted(history, boot.precautions)
    if failure.worker_lost and not failure.ran_out:
        return Retry(history, "")
    if boot.was_standby:  # its ports or its files may have gone while it waited, so nothing else is blamed
        return Retry(history, "new processes")
    # If a boot without the kept cache fails too, that was not to blame.
    is_blamed = boot.had_kept_cache and failure.ran_out
    history = replace(history, cache=replace(history.cache, failure=failure.gist if is_blamed else ""))
    if boot.had_kept_cache:  # the next launch has none, so this try does not count
        return Retry(history, "an empty KV cache")
    if boot.misfit == Lever.RESIZE:
        return _counted(_with_misfit(history, boot), "a KV cache of one size")
    # Whatever it was, the engine alone may not meet it. These tries end by themselves, so they do not count.
    if boot.had_kept_weights and failure.may_come_from_keeping:
        return Retry(doubting_weights(history, "a boot with the kept ones has failed"), "the weights loaded anew")
    if boot.has_moved_weights and failure.may_come_from_keeping:
        change = "weights that are not kept; `memory.keep_weights: false` starts with that"
        return Retry(_keeping_no_weights(history, failure.gist), change)
    if history.weights.refusals < MAX_REFUSALS:  # a boot without them fails too, so they were not to blame
        history = _keeping_no_weights(history, "")
    if boot.misfit:
        return _counted(_with_misfit(history, boot), "guard mode; `memory.mode: guard` starts with that")
    return Retry(history, "")


def doubting_cache(history: History, doubt: str) -> History:
    """Have the next launch start with an empty KV cache."""
    return replace(history, cache=replace(history.cache, doubt=history.cache.doubt or doubt))


def doubting_weights(history: History, doubt: str) -> History:
    """Have the next launch load the weights anew."""
    return replace(history, weights=replace(history.weights, doubt=doubt))


def gives_up(history: History) -> bool:
    """Tell whether launches keep giving wrong answers, so that only the operator can help."""
    return history.wrong_boots > 1


def afresh(history: History) -> History:
    """Forget all failures, as for another config."""
    history = replace(history, cache=CacheFailures(doubt=history.cache.doubt))
    weights = WeightFailures(doubt=history.weights.doubt)
    return replace(history, failures=0, relaunches=0, lost_boots=0, wrong_boots=0, misfits={}, weights=weights)


def cold(history: History) -> History:
    return replace(doubting_weights(afresh(history), "the operator has asked to keep nothing"), is_cold=True)


def after_refusal(history: History, refusal: Failed) -> History:
    """A rank has found that it cannot use the kept weights. Damaged ones may also have filled the kept cache."""
    if DAMAGE in str(refusal.error):
        history = doubting_cache(history, "the weights were damaged")
    refusals = history.weights.refusals + 1
    weights = WeightFailures(refusal.gist if refusals >= MAX_REFUSALS else "", "a rank has refused them", refusals)
    return replace(history, weights=weights)


def _keeping_no_weights(history: History, failure: str) -> History:
    return replace(history, weights=replace(history.weights, failure=failure))


def _counted(history: History, change: str) -> Retry:
    if history.relaunches >= MAX_RELAUNCHES:
        return Retry(history, "")
    return Retry(replace(history, relaunches=history.relaunches + 1), change)


def _with_misfit(history: History, boot: BootFailed) -> History:
    assert boot.misfit is not None
    return replace(history, misfits={**history.misfits, boot.misfit: boot.failure.gist})
