"""The bypass, between a real aiohttp client and a server that cuts its answers anywhere."""

import asyncio
import contextlib
import itertools
import random

import aiohttp
import pytest

from tidegate.workers.gateway import bypass, forwarding
from tidegate.workers.gateway.poller import Poller

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
PLAIN = b"data: 1\n\n"
ODD = [b"a\r\n\r\n", b"\r\n", b"0\r\n\r\n", b"\r", b"\n", b"3\r\nabc\r\n", b"x" * 100_000]


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


async def fetch(answers, has_room=lambda: True):
    """Each answer is a list of writes, and ends its connection if the last is None.

    Returns the bodies, the bytes that went past aiohttp, and the number of connections.
    """
    unsent, connections = list(answers), []

    async def serve(reader, writer):
        connections.append(writer)
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while await reader.readuntil(b"\r\n\r\n"):
                for write in [HEAD, *unsent.pop(0)]:
                    if write is None:
                        return
                    writer.write(write)
                    await asyncio.sleep(0.001)

    def sink(data):
        bodies[-1] += data
        return has_room()

    bodies, parsed_bytes, poller = [], 0, Poller()
    async with await asyncio.start_server(serve, "127.0.0.1") as server, forwarding.new_session(True) as session:
        for _ in answers:
            bodies.append(b"")
            async with session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as answer:
                async for data in answer.content.iter_any():
                    if sink(data):
                        await bypass.read_into(sink, answer, poller)
                parsed_bytes += answer.content.total_bytes
    return bodies, sum(map(len, bodies)) - parsed_bytes, len(connections)


@pytest.mark.parametrize("seed", range(8))
def test_every_body_arrives_whole_and_its_connection_is_used_again(seed):
    chance, bodies, answers = random.Random(seed), [], []
    for _ in range(5):
        pieces = [chance.choice(ODD) if chance.random() < 0.1 else PLAIN for _ in range(60)]
        chunks = [*map(chunk, pieces), b"1;extension\r\n!\r\n", chunk(PLAIN), chunk(b"")]
        ends = list(itertools.accumulate(map(len, chunks)))
        cuts = {abs(end - chance.choice([0, 0, 0, 1, 2, 5, 12, 13])) for end in chance.sample(ends, 30)}
        wire = b"".join(chunks)
        answers.append([wire[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])])
        bodies.append(b"".join(pieces) + b"!" + PLAIN)
    got, bypassed_bytes, connections = asyncio.run(fetch(answers, lambda: chance.random() < 0.9))
    assert got == bodies and bypassed_bytes > 0 and connections == 1


@pytest.mark.parametrize("offset", [0, 6])
def test_nearly_all_of_a_plain_stream_goes_past_aiohttp_even_if_no_read_ends_with_a_chunk(offset):
    wire, size = chunk(PLAIN) * 200 + chunk(b""), len(chunk(PLAIN)) * 2
    writes = [wire[:offset], *(wire[start : start + size] for start in range(offset, len(wire), size))]
    (body,), bypassed_bytes, _ = asyncio.run(fetch([writes]))
    assert body == PLAIN * 200 and bypassed_bytes > len(body) / 2


@pytest.mark.parametrize("end", [b"", b"9\r\ndata", b"0\r\n"])
def test_a_body_that_is_cut_off_never_passes_for_a_whole_one(end):
    with pytest.raises(aiohttp.ClientError):
        asyncio.run(fetch([[*[chunk(PLAIN)] * 10, end, None]]))
