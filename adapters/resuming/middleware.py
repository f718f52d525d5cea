"""Around the engine's ASGI app: take a journal off the request, and put notes into the stream."""

import functools
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

from tidegate.adapters.patching import asgi
from tidegate.adapters.patching.asgi import App, Message, Receive, Send
from tidegate.adapters.patching.hooks import Hooks, Need
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.patching.survey import misfits, survey
from tidegate.adapters.protocol import notes
from tidegate.adapters.resuming.journal import CURRENT, Journal


def hooks(engine: str, device: str, needs: Iterable[Need]) -> Hooks:
    def build(original: Callable[..., Any], app: Any) -> Any:
        if not _fits(engine, device, needs):
            return original(app)
        return functools.partial(_serve, original(app))

    return {asgi.BUILD_APP: build}


def _fits(engine: str, device: str, needs: Iterable[Need]) -> bool:
    """The hooks are in several processes, and are of use only together."""
    sources = Sources.of(engine)
    relevant = (need for need in needs if need.adapter == notes.ADAPTER and need.applies(device, sources.exists))
    return not misfits(survey(relevant, lambda _, target: sources.check(target)))


async def _serve(app: App, scope: Message, receive: Receive, send: Send) -> None:
    headers = dict(scope.get("headers", ()))
    if scope["type"] != "http" or (size := headers.get(notes.HEADER.encode())) is None:
        await app(scope, receive, send)
        return
    kept = [(name, value) for name, value in scope["headers"] if name != notes.HEADER.encode()]
    earlier = b""
    try:
        if size_bytes := int(size):
            earlier, receive = await _split_off(size_bytes, receive)
            rest = b"%d" % (int(headers.get(b"content-length", b"")) - size_bytes)
            kept = [(name, rest if name == b"content-length" else value) for name, value in kept]
        journal = Journal(notes.read_journal(earlier))
    except ValueError as error:
        await asgi.answer(send, HTTPStatus.BAD_REQUEST, {"error": f"the journal cannot be read: {error}"})
        return
    token = CURRENT.set(journal)
    try:
        await app(scope | {"headers": kept}, receive, _with_notes(journal, send))
    finally:
        CURRENT.reset(token)


async def _split_off(size_bytes: int, receive: Receive) -> tuple[bytes, Receive]:
    """The start of the body, and the way to the rest."""
    start = bytearray()
    while True:
        message = await receive()
        start += message.get("body", b"")
        if len(start) >= size_bytes or not message.get("more_body"):
            break
    left = [message | {"body": bytes(start[size_bytes:])}]

    async def receive_rest() -> Message:
        return left.pop() if left else await receive()

    return bytes(start[:size_bytes]), receive_rest


def _with_notes(journal: Journal, send: Send) -> Send:
    is_stream, between_events = False, True

    async def noted(message: Message) -> None:
        nonlocal is_stream, between_events
        if message["type"] == "http.response.start":
            headers = dict(message.get("headers", ()))
            is_plain = not headers.keys() & {b"content-encoding", b"content-length"}
            is_stream = is_plain and headers.get(b"content-type", b"").startswith(b"text/event-stream")
            if not is_stream and any(usage := journal.usage):
                usage_header = (notes.USAGE_HEADER.encode(), usage.encode())
                message = message | {"headers": [*message.get("headers", ()), usage_header]}
        elif is_stream and (body := bytes(message.get("body", b""))):
            if between_events:
                message = message | {"body": journal.take_comments() + body}
            between_events = body.endswith((b"\n\n", b"\n\r\n"))
        await send(message)

    return noted
