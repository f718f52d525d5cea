"""When a host takes the first one for gone."""

import pytest

from tidegate.controller.processes.hosts.agent import FirstHost
from tidegate.controller.processes.hosts.orders import ENDING

REFUSED, SILENT = ConnectionRefusedError(), TimeoutError()


def after(*spells):
    """Each spell is what the beacon does, and for how many seconds. It is asked once a second."""
    answers = [answer for answer, seconds in spells for _ in range(seconds)]
    now = 0

    def read():
        if isinstance(answers[now - 1], OSError):
            raise answers[now - 1]
        return answers[now - 1]

    first = FirstHost(read, lambda: now)
    while now < len(answers) and not first.is_gone:
        now += 1
        first.ask()
    return first


@pytest.mark.parametrize(
    ("spells", "is_gone"),
    [
        ([("a", 100), (REFUSED, 1)], False),
        ([("a", 1), (REFUSED, 20)] * 5, False),
        ([(REFUSED, 20), ("a", 1)], False),
        ([("a", 1), (SILENT, 600), (REFUSED, 1)], False),
        ([("a", 1), (REFUSED, 40)], True),
        ([("a", 1), (SILENT, 3700)], True),
    ],
)
def test_only_lasting_refusals_or_an_hour_of_silence_end_a_host(spells, is_gone):
    assert after(*spells).is_gone == is_gone


def test_the_epoch_of_the_heads_ray_stands_while_that_is_down():
    assert [after(("a", 1), ("", 5)).epoch, after(("a", 1), ("", 5), ("b", 1)).epoch] == ["a", "b"]


@pytest.mark.parametrize(("later", "is_gone"), [("a-1", False), ("b-0", True), (ENDING, True)])
def test_a_host_ends_with_the_first_ones_agent_but_not_with_its_ray(later, is_gone):
    first = after(("a-0", 1), (SILENT, 5), ("", 1), (later, 1))
    assert (first.is_gone, first.epoch) == (is_gone, "a-0" if is_gone else later)
