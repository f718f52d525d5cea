"""A stand-in for an engine's HTTP server. It waits for a batch of streams, then gives each an event in every step."""

import json
import socket
import time
from dataclasses import dataclass

from tidegate.adapters.protocol import notes

STREAMS = 256
CLOCK_KEY = b'"written_ns":'
_STREAM_HEADERS = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
    b"Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
)
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@dataclass(frozen=True)
class Load:
    steps: int
    step_s: float = 0  # from the start of one step to that of the next
    event_s: float = 0  # the time that the server takes to make each event
    top_logprobs: int = 0
    events_per_write: int = 1  # with more, the mock outruns any gateway
    has_notes: bool = True  # as an engine has that can resume a stream


def serve(port: int, load: Load) -> None:
    with socket.create_server(("127.0.0.1", port), backlog=STREAMS * 2) as listener:
        links, wants_notes = _accept_batch(listener)
    wants_notes = wants_notes and load.has_notes

    def note(word: bytes) -> bytes:
        return b"%s%s\n\n" % (notes.PREFIX, word) if wants_notes else b""

    for link in links:
        link.sendall(_STREAM_HEADERS + (_chunk(note(notes.BEGIN)) if wants_notes else b""))
    started = time.perf_counter()
    for step in range(load.steps):
        output_note, event = _output(step, load.top_logprobs)
        before_clock, after_clock = event.rsplit(b"0", 1)
        before_clock = note(output_note) + before_clock
        time.sleep(max(0, started + step * load.step_s - time.perf_counter()))
        for link in links:
            made_at = time.perf_counter() + load.event_s
            while time.perf_counter() < made_at:
                pass
            link.sendall(_chunk(b"%s%d%s" % (before_clock, time.monotonic_ns(), after_clock)) * load.events_per_write)
    for link in links:
        with link:
            link.sendall(_chunk(note(notes.LAST) + b"data: [DONE]\n\n") + _chunk(b""))


def _accept_batch(listener: socket.socket) -> tuple[list[socket.socket], bool]:
    """Returns the connections of the streams, and whether they have asked for notes."""
    links: list[socket.socket] = []
    while len(links) < STREAMS:
        link, _ = listener.accept()
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request = link.recv(4096)
        if not request.startswith(b"POST"):  # the gateway asks for the list of models
            with link:
                link.sendall(_NOT_FOUND)
            continue
        while not request.endswith(b"}"):
            request += link.recv(4096)
        links.append(link)
    return links, notes.HEADER.encode() in request.lower()


def _output(step: int, top_logprobs: int) -> tuple[bytes, bytes]:
    """Returns the note and the event of one token of a chat, as vLLM writes them, and a field for the clock."""
    token_id, text = 1000 + step, f" w{step}"
    scores = [(token_id + rank, -0.0123456789 * (step + rank), rank + 1, text) for rank in range(top_logprobs)]
    shown = [{"token": text, "logprob": logprob, "bytes": list(text.encode())} for _, logprob, _, _ in scores]
    logprobs = {"content": [shown[0] | {"top_logprobs": shown}]} if shown else None
    event = {
        "id": "chatcmpl-9f2c41d7be6a8035",
        "object": "chat.completion.chunk",
        "created": 1798862400,
        "model": "meta-llama/Llama-3.1-8B-Instruct",
        "choices": [{"index": 0, "delta": {"content": text}, "logprobs": logprobs, "finish_reason": None}],
        "written_ns": 0,
    }
    note = notes.note_of(notes.Output(len(text), [token_id], [scores] if scores else None))
    return note, b"data: %s\n\n" % json.dumps(event, separators=(",", ":")).encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)
