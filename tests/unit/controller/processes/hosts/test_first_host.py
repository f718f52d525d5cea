"""When a host takes the first one for gone."""

import pytest

from tidegate.controller.processes.hosts.agent import FirstHost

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
