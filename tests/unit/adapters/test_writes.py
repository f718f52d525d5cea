"""What reaches the gateway, and when, from a server that is busy and from one that is not."""

import asyncio
import re

import pytest

from tidegate.adapters.protocol import notes
from tidegate.adapters.resuming import middleware, writes
from tidegate.adapters.resuming.journal import CURRENT

START = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}


class Rate:
    def __init__(self, events_per_write):
        self.events_per_write = events_per_write

    def count(self, now):
        pass


def serve(script, events_per_write=3, reader_s=0):
    """`script` gets a way to send an output's events, and the list of writes so far, with the events of each."""
    written = []

    async def send(message):
        await asyncio.sleep(reader_s)
        if body := message.get("body"):
            written.append([int(number) for number in re.findall(rb"data: (\d+)", body)])

    async def app(scope, receive, send):
        async def output(*numbers):
            CURRENT.get().count("request", notes.Usage(1, 0, 1))
            CURRENT.get().note(b"1 %d" % numbers[0])
            for number in numbers:
                await send({"type": "http.response.body", "body": b"data: %d\n\n" % number, "more_body": True})

        await send(START)
        await script(output, written)
        await send({"type": "http.response.body"})

    scope = {"type": "http", "headers": [(notes.HEADER.encode(), b"0")]}
    asyncio.run(middleware._serve(app, Rate(events_per_write), scope, None, send))
    return written


async def four_outputs(output, _):
    for numbers in ((0, 1), (2,), (3, 4), (5,)):
        await output(*numbers)


def test_a_busy_server_joins_events_but_holds_back_neither_the_first_output_nor_the_end(monkeypatch):
    monkeypatch.setattr(writes, "MOST_WAIT_S", 60)
    assert serve(four_outputs) == [[0], [1], [2, 3, 4], [5]]


def test_a_server_that_is_not_busy_writes_each_event():
    assert serve(four_outputs, events_per_write=1) == [[number] for number in range(6)]


@pytest.mark.parametrize("reader_s", [0, 0.2])
def test_events_come_in_order_when_their_stream_stands_still(reader_s):
    async def script(output, written):
        await output(0)
        await output(1)
        while [1] not in written:
            await asyncio.sleep(0.01)
        for number in range(2, 8):
            await output(number)
            await asyncio.sleep(number % 2 * 1.5 * writes.MOST_WAIT_S)

    assert [number for write in serve(script, reader_s=reader_s) for number in write] == list(range(8))


@pytest.mark.parametrize(("events_per_s", "events_per_write"), [(200, 0), (3900, 1), (15_000, 7)])
def test_the_more_events_a_server_has_the_more_share_a_write(events_per_s, events_per_write):
    rate = writes.EventRate()
    for number in range(events_per_s):
        rate.count(100 + number / events_per_s)
    assert rate.events_per_write == events_per_write
    rate.count(200)
    assert rate.events_per_write == 0
