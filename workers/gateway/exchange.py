"""One request: held while the engine is away, and sent to each generation in turn until one has finished it."""

import contextlib
import time
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp
from aiohttp import web

from tidegate.adapters.protocol import notes
from tidegate.workers.gateway import forwarding
from tidegate.workers.gateway.admission import Admission, Ticket
from tidegate.workers.gateway.bodies import Body
from tidegate.workers.gateway.directions import BROKEN, CONTINUED, FULL, NOT_RESUMABLE, SENT_AGAIN, Upstream
from tidegate.workers.gateway.liveness import Liveness
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.reply import SILENT_COMMENT_S, HungUp, Reply
from tidegate.workers.gateway.stream import ABORTED, Diverged, Stream
from tidegate.workers.gateway.tally import Tally

WHOLE_BYTES = 256 << 10  # an answer up to this size is read before the client gets any of it
SETTLE_S = 1
SHOWN_CHARS = 1000
EVENT_PATHS = ("/v1/", "/generate", "/inference/", "/invocations")  # others stream in other forms


@dataclass(frozen=True)
class Shared:
    admission: Admission
    liveness: Liveness
    session: aiohttp.ClientSession
    tally: Tally


class _Cut(Exception):
    """The generation is over."""


class _Paused(Exception):
    """To let another request run alone."""


class Exchange:
    def __init__(self, request: web.BaseRequest, shared: Shared) -> None:
        self._request, self._shared, self._admission, self._tally = request, shared, shared.admission, shared.tally
        self._ticket = Ticket(harmless=request.method in ("GET", "HEAD", "OPTIONS"))
        self._body = Body(request, shared.admission.directions.bounds, shared.tally)
        self._reply, self._stream = Reply(request), Stream()
        self._arrived_at = time.monotonic()
        self._is_held = self._was_held = self._was_dropped = False
        self._model = ""  # that the client has got events from

    async def run(self) -> web.StreamResponse:
        self._tally.requests_total += 1
        with contextlib.suppress(HungUp):
            try:
                await self._body.read()
                return await self._until_finished()
            except Refused as refusal:
                if refusal.kind in self._tally.failed_total:
                    self._tally.failed_total[refusal.kind] += 1
                return await self._reply.refuse(refusal)
            finally:
                self._reply.close()
                self._body.release()
        return self._reply.response or web.Response()

    async def _until_finished(self) -> web.StreamResponse:
        was_cut = False
        while True:
            try:
                upstream = self._admission.enter_at_once(self._ticket) or await self._wait()
                if self._stream.sent_events and upstream.model != self._model:
                    raise _not_resumable("another model or engine is served now")
                self._tally.resumed_total[CONTINUED if self._stream.sent_events else SENT_AGAIN] += was_cut
                return await self._send(upstream)
            except _Cut:
                was_cut = True
                self._require_resumable()
            except _Paused:
                was_cut = False
            finally:
                self._admission.leave(self._ticket)

    async def _wait(self) -> Upstream:
        if not self._body.is_kept:
            raise Refused(FULL, "the engine is away, and the requests that wait for it fill gateway.max_held_bytes")
        self._tally.held_total += not self._was_held
        self._is_held = self._was_held = True
        self._keep_alive()
        try:
            return await self._admission.wait_for_turn(self._ticket)
        finally:
            self._is_held = False

    def _keep_alive(self) -> None:
        async def may_start() -> bool:  # a short hold keeps its status code, and needs no comments
            is_long = self._admission.directions.bounds.hold_s > SILENT_COMMENT_S
            return is_long and self._request.path.startswith(EVENT_PATHS) and await self._body.asks_for_stream()

        self._reply.keep_alive(lambda: self._is_held, may_start)

    def _require_resumable(self) -> None:
        if not self._body.is_kept:
            raise _not_resumable("there was no room to keep it within gateway.max_held_bytes")
        if self._reply.response and not self._reply.is_stream:
            raise _not_resumable("a part of its answer has been sent")
        if not self._stream.resumable:
            raise _not_resumable("this engine gives no token ids to go on from for such a request")

    async def _send(self, upstream: Upstream) -> web.StreamResponse:
        request, journal = self._request, bytes(self._stream.journal)
        headers = forwarding.headers_for_engine(request)
        if request.method == "POST":
            headers[notes.HEADER] = str(len(journal))
        if request.body_exists and (length := self._body.length(journal)) is not None:
            headers["Content-Length"] = str(length)
        url, data = forwarding.url_on(upstream, request), self._body.after(journal)
        try:
            async with self._shared.session.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            ) as answer:
                if _is_stream(answer):
                    return await self._relay_stream(answer, upstream)
                return await self._relay_other(answer, upstream)
        except Diverged as reason:
            raise _not_resumable(str(reason)) from None
        except aiohttp.ClientError as error:
            if self._body.refusal:
                raise self._body.refusal from None
            await self._require_alive(upstream, SETTLE_S, has_run=not isinstance(error, aiohttp.ClientConnectorError))
            if self._reply.response is None and self._body.is_kept and not self._was_dropped:
                self._was_dropped = True  # as when the engine has just closed a connection that was idle
                raise _Cut from None
            raise Refused(BROKEN, "the engine has dropped the request", HTTPStatus.BAD_GATEWAY) from None

    async def _require_alive(self, upstream: Upstream, after_s: float, has_run: bool = True) -> None:
        if not await self._shared.liveness.lives_on(upstream, after_s):
            if has_run:
                self._ticket.cut_in.add(upstream.generation)
            raise _Cut

    async def _relay_stream(self, answer: aiohttp.ClientResponse, upstream: Upstream) -> web.StreamResponse:
        stream, reply, self._model = self._stream, self._reply, upstream.model
        await reply.start(answer.status, answer.reason, forwarding.end_to_end(answer.headers), is_stream=True)
        self._keep_alive()
        stream.begin()
        first_at = None
        async for data in answer.content.iter_any():
            had_text = stream.has_text
            if events := stream.feed(data):
                await self._write(events, had_text)
                first_at = first_at or (time.monotonic() if stream.has_text else None)
                self._judge_trial(first_at)
        if stream.in_doubt:
            await self._require_alive(upstream, SETTLE_S)
        reply.close()
        had_text = stream.has_text
        await self._write(stream.finish(), had_text, is_last=True)
        assert reply.response is not None
        return reply.response

    async def _write(self, events: bytes, had_text: bool, is_last: bool = False) -> None:
        if self._stream.has_text and not had_text:
            self._tally.count_first_token(time.monotonic() - self._arrived_at)
        await self._reply.write(events, is_last)

    def _judge_trial(self, first_at: float | None) -> None:
        trial_s = self._ticket.trial_s
        has_passed = trial_s is not None and first_at is not None and time.monotonic() - first_at > trial_s
        if has_passed and self._admission.pass_trial(self._ticket, self._stream.resumable):
            raise _Paused

    async def _relay_other(self, answer: aiohttp.ClientResponse, upstream: Upstream) -> web.StreamResponse:
        reply, headers = self._reply, forwarding.end_to_end(answer.headers)
        is_small = answer.content_length is not None and answer.content_length <= WHOLE_BYTES
        whole = await answer.read() if is_small else b""
        may_be_aborted = ABORTED.search(whole) if is_small else not self._ticket.harmless
        if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR or may_be_aborted:
            await self._require_alive(upstream, 0)
        if reply.response is not None:  # a comment has gone out under a status of 200
            said = f"the engine has answered with {answer.status}: {whole.decode(errors='replace')[:SHOWN_CHARS]}"
            raise _not_resumable(said) if self._stream.sent_events else Refused("engine_error", said, answer.status)
        if is_small:
            return web.Response(status=answer.status, reason=answer.reason, headers=headers, body=whole)
        await reply.start(answer.status, answer.reason, headers, is_stream=False)
        async for data in answer.content.iter_any():
            await reply.write(data)
        assert reply.response is not None
        return reply.response


def _is_stream(answer: aiohttp.ClientResponse) -> bool:
    is_plain = "Content-Encoding" not in answer.headers and answer.content_length is None
    return answer.status == HTTPStatus.OK and is_plain and answer.content_type == "text/event-stream"


def _not_resumable(reason: str) -> Refused:
    return Refused(NOT_RESUMABLE, f"the engine was restarted, and this request cannot be resumed: {reason}")
