"""The line, and the search for a request that kills the engine, on a clock that the tests move."""

import asyncio
import itertools
import sys
from types import SimpleNamespace

import pytest

from tidegate.workers.gateway import admission, blame, probation
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.directions import Bounds, Death, Directions, Gate, Upstream
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tickets import Ending, Ticket
from tidegate.workers.spec import Address

CLOCK = SimpleNamespace(now=0, monotonic=lambda: CLOCK.now)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(admission, "PROBATION_LOOK_S", 0)
    monkeypatch.setattr(admission, "time", CLOCK)
    CLOCK.now = 0


class Line:
    """Its requests run until they are cut, and then wait again."""

    def __init__(self, hold_s=60):
        self._bounds, self.deaths, self.refused, self._tasks = Bounds(hold_s=hold_s), (), {}, []
        self.admission = Admission(self._directions(Gate.OPEN, 1))

    def _directions(self, gate, generation):
        upstream = Upstream(generation, Address("127.0.0.1", 1), "/health", "m")
        return Directions(gate, None, self._bounds, (upstream,), self.deaths[-5:])

    def send(self, content, **fields):
        ticket = Ticket(digest=str(content).encode, **fields)
        if not self.admission.enter_at_once(ticket):
            self._tasks.append(asyncio.create_task(self._wait(ticket)))
        return ticket

    async def _wait(self, ticket):
        try:
            await self.admission.wait_for_turn(ticket)
        except Refused as refusal:
            self.refused[ticket] = refusal.kind

    async def die(self, given_up=(), **fields):
        """Returns as soon as the next generation has its first requests."""
        await asyncio.sleep(0)
        generation, cut = len(self.deaths) + 1, self.admission.running
        assert generation < 12
        self.deaths += (Death(generation, "a fault", **fields),)
        self.admission.follow(self._directions(Gate.HOLDING, generation))
        for ticket in cut:
            ticket.ending = Ending.CUT
            self.admission.leave(ticket)
            if ticket not in given_up:
                self._tasks.append(asyncio.create_task(self._wait(ticket)))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        self.admission.follow(self._directions(Gate.OPEN, generation + 1))
        await asyncio.sleep(0)

    async def until(self, condition, step_s=0.25):
        async with asyncio.timeout(10):
            while not condition():
                CLOCK.now += step_s
                await asyncio.sleep(0)

    async def until_none_waits(self):
        await self.until(lambda: self.admission.held == 0)


@pytest.mark.parametrize("position", [0, 7, 18, 31])
def test_the_killer_is_found_by_halving_and_no_other_request_fails(position):
    async def play():
        line = Line()
        tickets = [line.send(number) for number in range(32)]
        killer = tickets[position]
        while killer not in line.refused:
            await line.die()
            await line.until(lambda: killer in line.admission.running or killer in line.refused)
        await line.until_none_waits()
        assert line.refused == {killer: "fatal"} and len(line.deaths) <= 2 + 5 + 1
        assert len(line.admission.running) == 31 and not any(ticket.on_probation for ticket in line.admission.running)

    asyncio.run(play())


def test_two_killers_are_both_found_and_stay_refused():
    async def play():
        line = Line()
        killers = {ticket for number in range(8) if (ticket := line.send(number)) and number in (2, 5)}
        while line.refused.keys() != killers:
            await line.die()
            await line.until(lambda: killers & set(line.admission.running) or line.refused.keys() == killers)
        copies = {line.send(2), line.send(5)}
        await line.until(lambda: line.refused.keys() == killers | copies and len(line.admission.running) == 6)

    asyncio.run(play())


def test_half_of_the_suspects_run_at_once_beside_new_requests_and_none_times_out():
    async def play():
        line = Line(hold_s=0.5)
        tickets = [line.send(number) for number in range(20)]
        await line.die()
        await line.die()
        new = line.send("new")
        assert set(line.admission.running) == {*tickets[:10], new}
        await line.until(lambda: line.admission.held == 0, step_s=0)
        assert len(line.admission.running) == 21 and not line.refused

    asyncio.run(play())


@pytest.mark.parametrize(("is_unexplained", "deaths"), [(True, 3), (False, 2)], ids=["kills", "errors"])
def test_streams_that_were_giving_tokens_all_go_on_at_once_after_a_second_kill(is_unexplained, deaths):
    async def play():
        line, running = Line(), []
        for number in range(8):
            line.send(number, progress=itertools.count().__next__)
        for _ in range(deaths):
            await line.die(is_unexplained=is_unexplained)
            running.append(len(line.admission.running))
        assert running == [8] * (deaths - 1) + [4]

    asyncio.run(play())


def test_a_stream_that_gives_tokens_and_then_kills_with_no_error_is_still_refused():
    async def play():
        line = Line()
        killer = line.send("killer", progress=itertools.count().__next__)
        while killer not in line.refused:
            await line.die(is_unexplained=True)
            await line.until(lambda: killer in line.admission.running or killer in line.refused)
        assert len(line.deaths) == 4

    asyncio.run(play())


@pytest.mark.parametrize(("is_read", "most_s"), [(False, 1), (True, probation.ALONE_S + 1)], ids=["not read", "long"])
def test_a_suspect_that_runs_alone_holds_no_other_for_long(monkeypatch, is_read, most_s):
    async def play():
        line = Line()
        line.send("suspect", is_read=lambda: is_read)
        await line.die()
        await line.die()
        new = line.send("new")
        await line.until(lambda: new in line.admission.running)
        assert len(line.admission.running) == 2 and CLOCK.now <= most_s

    monkeypatch.setattr(probation, "PROBATION_S", 1000)
    asyncio.run(play())


def test_a_killer_that_is_sent_anew_to_a_busy_engine_is_refused_for_an_hour():
    async def play():
        line = Line()
        for number in range(8):
            line.send(number)
        while True:
            await line.until_none_waits()
            await line.until(lambda: not any(ticket.on_probation for ticket in line.admission.running))
            killer = line.send("killer")
            await line.until(lambda killer=killer: killer in line.admission.running or killer in line.refused)
            if line.refused:
                break
            await line.die(given_up=[killer])
        assert line.refused == {killer: "fatal"} and len(line.deaths) == 4
        CLOCK.now += blame.REMEMBERED_S
        assert line.send("killer") in line.admission.running

    asyncio.run(play())


def test_a_stream_that_gives_tokens_on_each_generation_is_not_blamed_for_deaths_after_its_probation():
    async def play():
        line, events = Line(), iter(range(1 << 60))
        stream = line.send("long", progress=lambda: next(events))
        for _ in range(8):
            await line.until(lambda: not stream.on_probation)
            await line.die()
        assert line.admission.running == [stream]

    asyncio.run(play())


def test_after_stalls_a_probation_lasts_until_a_token_shows_that_the_engine_is_not_stuck():
    async def play():
        line, events = Line(), []
        first, second = line.send(1, progress=events.__len__), line.send(2)
        await line.die(unnoticed_s=1000)
        await line.die(unnoticed_s=1000)
        await line.until(lambda: CLOCK.now > 100)
        assert line.admission.running == [first]
        events.append("token")
        await line.until(lambda: second in line.admission.running)
        assert CLOCK.now < 110

    asyncio.run(play())


@pytest.mark.parametrize("deaths", [1, 2])
def test_the_work_of_a_death_grows_in_line_with_the_streams(deaths):
    async def play(streams):
        line = Line()
        tickets = [line.send(number) for number in range(streams)]
        for _ in range(deaths):
            await line.die()
            await line.until(lambda: line.admission.held < streams)
            if len(line.deaths) < deaths:
                await line.until_none_waits()
        for ticket in tickets:  # they end one at a time, while others still wait
            await line.until(lambda ticket=ticket: ticket.launch.generation == deaths + 1)
            line.admission.leave(ticket)
            await asyncio.sleep(0)
        assert not line.refused

    def count_calls(streams):
        calls = [0]
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            asyncio.run(play(streams))
        finally:
            sys.setprofile(None)
        return calls[0]

    assert count_calls(800) < 10 * count_calls(100)
