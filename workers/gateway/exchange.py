"""One request: held while the engine is away, and sent to each generation in turn until one has finished it."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NoReturn

import aiohttp
from aiohttp import web

from tidegate.adapters.protocol import notes
from tidegate.workers.gateway import bypass, forwarding, model_list
from tidegate.workers.gateway.bodies import Body
from tidegate.workers.gateway.cors import Cors
from tidegate.workers.gateway.directions import (
    BROKEN,
    CONTINUED,
    ERROR_EVENT,
    FULL,
    NOT_RESUMABLE,
    REJECTED,
    SENT_AGAIN,
    SERVER_ERROR,
    Upstream,
)
from tidegate.workers.gateway.keys import Keys
from tidegate.workers.gateway.poller import Poller
from tidegate.workers.gateway.refusals import Refused, engine_error
from tidegate.workers.gateway.reply import SILENT_COMMENT_S, HungUp, Reply
from tidegate.workers.gateway.routes import Routes
from tidegate.workers.gateway.stream import ABORTED, Diverged, Stream
from tidegate.workers.gateway.tally import Tally
from tidegate.workers.gateway.tickets import Cut, Ending, Ticket
from tidegate.workers.gateway.traffic import ENGINE_ERROR, HUNG_UP, SERVED, Account, Traffic

WHOLE_BYTES = 256 << 10  # an answer up to this size is read before the client gets any of it
SETTLE_S = 1
JOURNAL_STEP_BYTES = 1 << 10  # a journal is counted again whenever it has grown by this much
ASSURED_JOURNAL_BYTES = 256 << 10  # up to this size, a journal is kept even while other requests fill the room
EVENT_PATHS = (  # other routes stream in other forms, or pass over a request's `stream`
    *("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"),
    *("/generate", "/inference/v1/generate", "/invocations"),
)


@dataclass(frozen=True)
class Shared:
    routes: Routes
    session: aiohttp.ClientSession
    tally: Tally
    keys: Keys
    cors: Cors
    poller: Poller = field(default_factory=Poller)

    @functools.cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.tally)


class Exchange:
    def __init__(self, request: web.BaseRequest, shared: Shared, key: str | None) -> None:
        """`key` is the client's, and has been checked."""
        self._key = key
        self._request, self._shared, self._tally = request, shared, shared.tally
        self._route = shared.routes.whole
        self._admission = self._route.admission
        self._body = Body(request, self._admission.directions.bounds, shared.tally)
        self._reply, self._stream = Reply(request, shared.cors), Stream()
        stream = self._stream
        self._ticket = Ticket(
            harmless=request.method in ("GET", "HEAD", "OPTIONS"),
            digest=self._body.digest,
            find_marks=self._body.marks,
            progress=lambda: stream.progress,
            is_read=self._reply.is_read,
        )
        self._account = Account(request, shared.keys.name_of(key), shared.traffic)
        self._model_name = ""  # as its client has it, under `models`
        self._is_held = self._was_held = self._was_dropped = False
        self._counted_journal_bytes = self._counted_journal_tokens = 0

    async def run(self) -> web.StreamResponse:
        self._tally.requests_total += 1
        response: web.StreamResponse | None = None
        with contextlib.suppress(HungUp):
            try:
                await self._body.read()
                self._reply.keep_alive(lambda: self._is_held, self._may_commit_to_stream)
                response = await (self._through_its_route() if self._shared.routes.by_model else self._until_finished())
                if self._account.outcome != ENGINE_ERROR:
                    self._account.outcome = SERVED
            except Refused as refusal:
                if refusal.kind in self._tally.failed_total:
                    self._tally.failed_total[refusal.kind] += 1
                if self._account.outcome == HUNG_UP:
                    self._account.outcome = refusal.kind
                response = await self._reply.refuse(refusal)
            finally:
                response = self._reply.response if response is None else response
                self._reply.close()
                self._body.release()
                self._count_tokens()
                self._account.close(None if response is None else response.status)
        return web.Response() if response is None else response

    async def _through_its_route(self) -> web.StreamResponse:
        request, routes = self._request, self._shared.routes
        if model_list.is_asked_for(request):
            await routes.refresh_names()
            response = routes.answer_list(request)
            response.headers.update(self._shared.cors.headers_for(request))
            return response
        if request.method == "OPTIONS":  # a browser's question names no model, so any engine answers it
            return await self._until_finished()
        name = await self._body.find_model()
        if name is None and not (self._body.is_kept or "model" in request.query):
            raise Refused(FULL, "gateway.max_held_bytes has no room to read the request as far as its `model`")
        if name:
            await routes.refresh_names(name)
        route = self._route = routes.choose(request.query.get("model") if name is None else name)
        self._admission = route.admission
        self._model_name = name or route.listed.name
        self._rename_model()  # now, so that its copies have one digest whenever that is taken
        with route.counting_request():
            return await self._until_finished()

    def _rename_model(self) -> None:
        if self._model_name:
            self._body.rename_model(self._route.name_for_engine(self._model_name))

    async def _until_finished(self) -> web.StreamResponse:
        was_cut = False
        while True:
            try:
                upstream = self._admission.enter_at_once(self._ticket)
                if upstream is None and (remembered := self._remembered_answer()) is not None:
                    return remembered
                upstream = upstream or await self._wait()
                if (begun := self._ticket.begun_on) and upstream.model != begun.model:
                    raise _not_resumable("another model or engine is served now")
                self._tally.resumed_total[CONTINUED if self._stream.sent_events else SENT_AGAIN] += was_cut
                self._account.resumptions += was_cut
                self._rename_model()  # an apply may have changed the engine's names meanwhile
                async with self._ticket.until_cut():
                    return await self._send(upstream)
            except Cut:
                was_cut = True
                if self._stream.sent_events:
                    self._ticket.begun_on = upstream
                self._require_resumable()
            finally:
                self._admission.leave(self._ticket)

    def _remembered_answer(self) -> web.Response | None:
        """Some requests need not wait for an engine that is away."""
        request, shared = self._request, self._shared
        if not model_list.is_asked_for(request):
            return shared.cors.repeat_preflight(request)
        response = self._route.engines_list.answer(request, next(iter(self._admission.directions.upstreams), None))
        response.headers.update(shared.cors.headers_for(request))
        return response

    async def _wait(self) -> Upstream:
        if not self._body.is_kept and self._admission.upstream is None:
            raise Refused(FULL, "the engine is away, and the requests that wait for it fill gateway.max_held_bytes")
        self._tally.held_total += not self._was_held
        self._is_held = self._was_held = True
        is_new, held_at = self._ticket.launch is None, time.monotonic()
        try:
            upstream = await self._admission.wait_for_turn(self._ticket)
        finally:
            self._is_held = False
            self._account.held_s += time.monotonic() - held_at
        if is_new:  # its key may have been revoked meanwhile
            self._ticket.ending = Ending.NOT_RUN
            self._key = self._shared.keys.check(self._request)
            self._ticket.ending = Ending.GIVEN_UP
        return upstream

    async def _may_commit_to_stream(self) -> bool:
        if self._is_held and self._admission.directions.bounds.hold_s <= SILENT_COMMENT_S:
            return False  # a short hold keeps its status code, and needs no comments
        return self._request.path in EVENT_PATHS and await self._body.asks_for_stream()

    def _require_resumable(self) -> None:
        if not self._body.is_kept:
            raise _not_resumable("there was no room to keep it within gateway.max_held_bytes")
        if self._reply.response and not self._reply.is_stream:
            raise _not_resumable("a part of its answer has been sent")
        if not self._stream.resumable:
            raise _not_resumable("this engine gives no token ids to go on from for such a request")

    async def _send(self, upstream: Upstream) -> web.StreamResponse:
        request, journal = self._request, bytes(self._stream.journal)
        headers = forwarding.headers_for_engine(request, self._shared.keys.for_engine(self._key, upstream))
        if request.method == "POST":
            headers[notes.HEADER] = str(len(journal))
        if request.body_exists and (length := self._body.length(journal)) is not None:
            headers["Content-Length"] = str(length)
        url, data = forwarding.url_on(upstream, request), self._body.after(journal)
        try:
            async with self._shared.session.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            ) as answer:
                self._shared.cors.learn(request, answer)
                if _is_stream(answer):
                    return await self._relay_stream(answer, upstream)
                return await self._relay_other(answer, upstream)
        except Diverged as reason:
            raise _not_resumable(str(reason)) from None
        except aiohttp.ClientError as error:
            if self._body.refusal:
                raise self._body.refusal from None
            if forwarding.is_shortage(error):
                await self._wait_out_shortage()
            await self._require_alive(upstream, SETTLE_S, has_run=not isinstance(error, aiohttp.ClientConnectorError))
            if self._reply.response is None and self._body.is_kept and not self._was_dropped:
                self._was_dropped = True  # as when the engine has just closed a connection that was idle
                raise Cut from None
            raise Refused(BROKEN, "the engine has dropped the request", HTTPStatus.BAD_GATEWAY) from None

    async def _wait_out_shortage(self) -> NoReturn:
        """A request that has no status yet is refused, and a stream that has one tries again."""
        self._ticket.ending = Ending.NOT_RUN
        if self._reply.response is None:
            raise Refused(FULL, "the gateway has no file descriptor or port left for a connection to the engine")
        await asyncio.sleep(SETTLE_S)
        raise Cut

    async def _require_alive(self, upstream: Upstream, after_s: float, has_run: bool = True) -> None:
        self._ticket.ending = Ending.CUT if has_run else Ending.NOT_RUN  # the client may hang up before that is known
        if not await self._route.liveness.lives_on(upstream, after_s):
            raise Cut
        if has_run:
            self._ticket.ending = Ending.GIVEN_UP

    async def _relay_stream(self, answer: aiohttp.ClientResponse, upstream: Upstream) -> web.StreamResponse:
        stream, reply = self._stream, self._reply
        await reply.start(answer.status, answer.reason, forwarding.end_to_end(answer.headers), is_stream=True)
        stream.begin()
        async for data in answer.content.iter_any():
            if self._relay_events(data):
                await bypass.read_into(self._relay_events, answer, self._shared.poller)
            await reply.wait_for_room()
        if stream.in_doubt:
            await self._require_alive(upstream, SETTLE_S)
            self._account.count_engine_error(ERROR_EVENT)
            self._account.excuse_gap()
        else:
            self._ticket.ending = Ending.SERVED
        reply.close()
        rest = stream.finish()
        if rest and stream.has_text:
            self._account.count_output()
        await reply.write(rest, is_last=True)
        assert reply.response is not None
        return reply.response

    def _relay_events(self, data: bytes) -> bool:
        """Runs for each read of a stream. Returns whether the client has room for more."""
        stream = self._stream
        events = stream.feed(data)
        has_room = self._reply.write_now(events)
        if events and stream.has_text:
            self._account.count_output()
        if not has_room:
            self._account.excuse_gap()
        if stream.usage or len(stream.journal) >= self._counted_journal_bytes + JOURNAL_STEP_BYTES:
            self._count_journal()
        return has_room

    def _count_journal(self) -> None:
        """A stream whose journal has no room runs on, but cannot be resumed."""
        journal_bytes = len(self._stream.journal)
        has_room = self._body.is_kept and self._body.count(journal_bytes - self._counted_journal_bytes)
        self._count_tokens()
        if not self._body.is_kept or (journal_bytes > ASSURED_JOURNAL_BYTES and not has_room):
            self._stream.drop_journal()
            self._body.give_up()
            self._counted_journal_bytes = 0

    def _count_tokens(self) -> None:
        """The engine tells a stream's usage at its start and its end. In between, the journal shows its tokens."""
        stream = self._stream
        self._counted_journal_tokens += notes.count_tokens(stream.journal[self._counted_journal_bytes :])
        self._counted_journal_bytes = len(stream.journal)
        self._account.count_usage(notes.Usage(output_tokens=self._counted_journal_tokens))
        if stream.usage:
            self._account.count_usage(stream.usage)
            stream.usage = None

    async def _relay_other(self, answer: aiohttp.ClientResponse, upstream: Upstream) -> web.StreamResponse:
        reply, headers = self._reply, forwarding.end_to_end(answer.headers)
        is_small = answer.content_length is not None and answer.content_length <= WHOLE_BYTES
        whole = await answer.read() if is_small else b""
        may_be_aborted = ABORTED.search(whole) if is_small else not self._ticket.harmless
        if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR or may_be_aborted:
            await self._require_alive(upstream, 0)
        if usage := headers.pop(notes.USAGE_HEADER, None):
            self._account.count_usage(notes.Usage.decode(usage))
        if not answer.ok:
            is_rejected = answer.status < HTTPStatus.INTERNAL_SERVER_ERROR
            self._account.count_engine_error(REJECTED if is_rejected else SERVER_ERROR)
        if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR:
            self._ticket.ending = Ending.SERVED if answer.ok else Ending.NOT_RUN
        if reply.response is not None:  # a comment has gone out under a status of 200
            refusal = engine_error(answer.status, whole or await answer.read())
            raise _not_resumable(str(refusal)) if self._stream.sent_events else refusal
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
