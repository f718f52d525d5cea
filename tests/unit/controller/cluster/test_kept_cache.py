import dataclasses

import pytest

from tests.support.samples import GIB, launch_spec
from tidegate.adapters.protocol.keeping import CacheLabel
from tidegate.adapters.protocol.levers import GUARDING, MANAGING, Lever
from tidegate.controller.cluster.kept_cache import decide
from tidegate.controller.state.checkpoint import CacheFailures, History
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import Layout, Origin

FACTS = NodeFacts((), "1", None, 500 * GIB, 400 * GIB, False, None, origin=Origin({"a file of the model": "1"}))
SERVED = History(generation=1, has_served=True)


def specs(**changes):
    return [launch_spec(**{"engine": "vllm", "levers": MANAGING, **changes})] * 2


FIRST = decide(True, specs(), [FACTS] * 2, History())
LABEL = CacheLabel(FIRST.keep.fingerprint, "layout", 100)


def restart(wanted=True, history=SERVED, second=None, **changes):
    """`second` has what differs on the second node."""
    node = dataclasses.replace(FACTS, cache_labels=(LABEL, LABEL))
    return decide(wanted, specs(**changes), [node, dataclasses.replace(node, **second or {})], history)


def test_a_first_launch_keeps_and_says_nothing_and_the_next_adopts():
    assert (FIRST.keep.why_not, FIRST.keep.adopts, FIRST.message) == ("", False, "")
    assert restart().keep.adopts and restart(max_chunk_tokens=256, floor_bytes=GIB).keep.adopts


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"second": {"cache_labels": (LABEL, None)}}, "holds no prefixes"),
        ({"second": {"cache_labels": (dataclasses.replace(LABEL, most_blocks=7),) * 2}}, "differ in size"),
        ({"second": {"origin": Origin({"a file of the model": "2"})}}, "have changed"),
        ({"engine_args": ("--dtype=float16",)}, "have changed"),
        ({"history": dataclasses.replace(SERVED, is_cold=True)}, "the operator"),
        ({"history": dataclasses.replace(SERVED, cache=CacheFailures(doubt="the doubt"))}, "the doubt"),
    ],
)
def test_in_doubt_no_rank_adopts_and_the_new_cache_is_kept(changes, reason):
    decision = restart(**changes)
    assert not decision.keep.adopts and not decision.keep.why_not and reason in decision.message


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"wanted": False}, "prefix_cache.keep is off"),
        ({"levers": GUARDING}, "cannot be resized"),
        ({"history": dataclasses.replace(SERVED, misfits={Lever.RESIZE: "a fork"})}, "cannot be resized"),
        ({"checks_answers": False}, "check_answers"),
        ({"layout": Layout(tp=2, pp=2)}, "parallel.pp"),
        ({"second": {"origin": Origin(doubts=("the cause",))}}, "the cause"),
        ({"history": dataclasses.replace(SERVED, cache=CacheFailures("the failure"))}, "the failure"),
    ],
)
def test_a_launch_that_cannot_keep_its_cache_says_why(changes, reason):
    keep = restart(**changes).keep
    assert reason in keep.why_not and not keep.adopts
