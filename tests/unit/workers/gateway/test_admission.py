"""The trials of requests that have been through two deaths."""

import asyncio
import math

from tidegate.workers.gateway.admission import TRIALS_S, Admission, Ticket
from tidegate.workers.gateway.directions import Death, Directions, Gate, Upstream
from tidegate.workers.spec import Address


def directions(gate, deaths):
    upstream = Upstream(deaths + 1, Address("127.0.0.1", 1), "/health", "m")
    return Directions("chat", gate, upstream=upstream, deaths=tuple(Death(n + 1, "") for n in range(deaths)))


async def reopened(deaths, *tickets):
    admission = Admission(directions(Gate.HOLDING, deaths))
    turns = [asyncio.create_task(admission.wait_for_turn(ticket)) for ticket in tickets]
    await asyncio.sleep(0)
    admission.follow(directions(Gate.OPEN, deaths))
    await turns[0]
    return admission, turns


def test_long_streams_take_turns_for_a_bounded_time_and_then_all_run():
    async def play():
        suspects, new, listing = [Ticket(cut_in={1, 2}) for _ in range(3)], Ticket(), Ticket(harmless=True)
        admission, turns = await reopened(2, *suspects, new, listing)
        for suspect, turn in zip(suspects[:2], turns, strict=False):
            await turn
            assert set(admission.running) == {suspect, listing} and suspect.trial_s == TRIALS_S / 3
            assert not admission.pass_trial(suspect, can_pause=False) and admission.enter_at_once(Ticket()) is None
            assert admission.pass_trial(suspect, can_pause=True)
            admission.leave(suspect)
            turns.append(asyncio.create_task(admission.wait_for_turn(suspect)))
            await asyncio.sleep(0)
        assert not admission.pass_trial(suspects[2], can_pause=True)
        assert set(admission.running) == {*suspects, new, listing}
        await asyncio.gather(*turns)

    asyncio.run(play())


def test_one_that_passed_and_was_in_another_death_runs_alone_to_its_end():
    async def play():
        admission, _ = await reopened(3, ticket := Ticket(cut_in={1, 2, 3}, cleared_of=2))
        return admission.running == [ticket] and ticket.trial_s

    assert asyncio.run(play()) == math.inf
