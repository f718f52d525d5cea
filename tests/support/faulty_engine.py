"""A real gateway, before a stand-in for an engine that fails on cue."""

import asyncio
import contextlib
import http.client
import json
import socket
import ssl
import subprocess
import threading
import uuid

from aiohttp import web

from tests.support.serve import eventually
from tidegate.adapters.protocol import notes
from tidegate.workers.agent.children import keep
from tidegate.workers.agent.gateway import Gateway
from tidegate.workers.gateway.directions import Bounds, Death, Directions, EngineKeys, Gate, Upstream
from tidegate.workers.node.network import free_port
from tidegate.workers.spec import Address

ALLOWED_ORIGIN = "http://chat.example"


class FaultyEngine:
    """It counts: a stream's text is 0, 1, 2 and so on. Each stream stops at the token `gate` until that is raised.

    With `late_headers`, a stream's headers wait for its first token, as SGLang's do.
    """

    def __init__(self, gate=1 << 30, notes=True, key=None, late_headers=False):
        self.key, self.late_headers = key, late_headers
        self.address, self.gate, self.notes = Address("127.0.0.1", free_port()), gate, notes
        self.arrivals, self.running, self.sent_tokens, self.healthy = [], set(), 0, True
        self.names = ["org/m"]  # that it lists
        self.models = []  # as the requests have named them
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._do(self._start())

    def kill(self):
        self._do(self._kill())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    async def _start(self):
        self._server = web.Server(self._handle, handler_cancellation=True, auto_decompress=False)
        self._listener = await self._loop.create_server(self._server, "127.0.0.1", self.address.port, backlog=2048)

    async def _kill(self):
        self._listener.close()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0.05)

    async def _handle(self, request):
        if request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}" and "open" not in request.query:
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": name} for name in self.names]})
        if request.path == "/socket":
            await (link := web.WebSocketResponse()).prepare(request)
            async for message in link:
                await link.send_str(message.data.upper())
            return link
        body, size = await request.content.read(), int(request.headers.get(notes.HEADER, 0))
        if request.path != "/v1/completions":
            seen = {
                "method": request.method,
                "path": request.raw_path,
                "headers": dict(request.headers),
                "size": len(body),
            }
            headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/elsewhere")]
            if request.headers.get("Origin") == ALLOWED_ORIGIN:
                headers.append(("Access-Control-Allow-Origin", ALLOWED_ORIGIN))
            return web.json_response(seen, status=int(request.query.get("status", 200)), headers=headers)
        asked = json.loads(body[size:])
        if "refusal" in asked:
            return web.json_response(asked["refusal"], status=400)
        self.arrivals.append(name := asked["prompt"][:20])
        self.models.append(asked.get("model"))
        self.running.add(name)
        try:
            return await self._complete(request, asked, len(notes.read_journal(body[:size])))
        finally:
            self.running.discard(name)

    async def _complete(self, request, asked, played):
        response, stream_id = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), uuid.uuid4().hex
        while self.late_headers and self.gate == 0:
            await asyncio.sleep(0.01)
        usage = notes.Usage(len(asked["prompt"]), 1, asked["max_tokens"]).encode()
        if asked.get("stream"):
            await response.prepare(request)
            await response.write(self._note(notes.BEGIN))
            await response.write(b'data: {"type": "message_start"}\n\n' * asked.get("opening_events", 0))
        for token in range(asked["max_tokens"]):
            while token >= asked.get("gate", self.gate) and self.healthy:
                await asyncio.sleep(0.01)
            if not self.healthy or token == asked.get("fails_at"):
                return await self._fail(response)
            if token >= played and (pause_s := asked.get("pause_s")):
                await asyncio.sleep(pause_s)
            if response.prepared:
                event = {"id": stream_id, "choices": [{"text": f"{token} "}], "padding": "x" * asked.get("padding", 0)}
                note = (
                    b"" if token < played else self._note(notes.note_of(notes.Output(2, [token], asked.get("scores"))))
                )
                await response.write(b"%sdata: %s\n\n" % (note, json.dumps(event).encode()))
                self.sent_tokens += 1
        if not response.prepared:
            return web.json_response(
                {"choices": [{"text": counted(asked["max_tokens"])}]}, headers={notes.USAGE_HEADER: usage.decode()}
            )
        await response.write(self._note(notes.LAST) + self._note(notes.USAGE + usage) + b"data: [DONE]\n\n")
        return response

    async def _fail(self, response):
        if not response.prepared:
            return web.json_response({"error": {"message": "the core is dead"}}, status=500)
        await response.write(b'data: {"error": {"message": "the core is dead"}}\n\ndata: [DONE]\n\n')
        return response

    def _note(self, note):
        return b"%s%s\n\n" % (notes.PREFIX, note) if self.notes else b""


def counted(tokens):
    return "".join(f"{token} " for token in range(tokens))


def status_of(link):
    with link, link.makefile("rb") as lines:
        return int(lines.readline().split()[1])


def completion(**asked):
    body = json.dumps({"prompt": "a", **asked}).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def make_certificate(folder):
    """Writes cert.pem and key.pem, and returns a client's context that trusts only them."""
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=tidegate"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run([*make.split(), *files], cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert.pem")


class Rig:
    """It does the controller's part, and the agent's."""

    def __init__(self, **bounds):
        self.listen, self.link = Address("127.0.0.1", free_port()), Gateway()
        self._exit_status = None
        self._agent = threading.Thread(target=keep, args=([self.link], lambda: self._exit_status), daemon=True)
        self.bounds, self.gate, self.upstream, self.deaths = Bounds(**bounds), Gate.HOLDING, None, ()
        self.engine, self.link.engine_keys = None, EngineKeys()
        self.more = {}  # the other fields of its directions
        self.headers, self.tls = {}, None  # its client's

    def __enter__(self):
        self._agent.start()
        eventually(lambda: self.view().pid)
        return self

    def __exit__(self, *_):
        self._exit_status = 0
        self._agent.join()
        if self.engine:
            self.engine.kill()

    def view(self):
        state = (self.gate, self.listen, self.bounds, (self.upstream,) if self.upstream else (), self.deaths)
        return self.link.direct(Directions(*state, **self.more))

    def boot(self, model="m", **options):
        self.engine, self.gate = FaultyEngine(**options), Gate.OPEN
        self.upstream = Upstream(
            self.upstream.generation + 1 if self.upstream else 1, self.engine.address, "/health", model
        )
        self.view()
        return self.engine

    def end(self, reason=None, **death):
        """With no reason, as for a restart."""
        engine, self.engine, self.gate = self.engine, None, Gate.HOLDING
        self.deaths += (Death(self.upstream.generation, reason, **death),) if reason else ()
        engine.kill()
        self.view()

    @contextlib.contextmanager
    def asking(self, path, body=None, method=None, headers=None):
        if self.tls:
            link = http.client.HTTPSConnection(str(self.listen), timeout=60, context=self.tls)
        else:
            link = http.client.HTTPConnection(str(self.listen), timeout=60)
        with contextlib.closing(link):
            link.request(
                method or ("GET" if body is None else "POST"), path, body, self.headers if headers is None else headers
            )
            yield link.getresponse()

    def ask(self, *arguments, **options):
        with self.asking(*arguments, **options) as response:
            return response.status, response.headers, response.read()

    def send(self, raw=b""):
        """Returns a connection on which those bytes have been sent."""
        link = socket.create_connection((self.listen.host, self.listen.port), 30)
        link.sendall(raw)
        return link

    def complete(self, prompt="a", max_tokens=10, **more):
        return self.ask("/v1/completions", json.dumps({"prompt": prompt, "max_tokens": max_tokens, **more}))

    def stream(self, *arguments, **more):
        """Its text, its ids and its error."""
        status, _, body = self.complete(*arguments, stream=True, **more)
        assert status == 200 and body.endswith(b"data: [DONE]\n\n") and notes.PREFIX not in body, body
        events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]
        error = events.pop()["error"] if "error" in events[-1] else None
        return "".join(event["choices"][0]["text"] for event in events), {event["id"] for event in events}, error
