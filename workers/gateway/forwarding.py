"""What changes in a request and its answer on their way through a proxy."""

import errno
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tidegate.workers.gateway.directions import Upstream

READ_BUFFER_BYTES = 32 << 10
MAX_HEADER_BYTES = 32 << 10
IDLE_S = 2  # the engines close an idle connection after 5 s

_OF_ONE_HOP = {
    "connection",
    "expect",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}


def new_session(keeps_connections: bool) -> aiohttp.ClientSession:
    """It adds nothing, decodes nothing, remembers nothing and has no deadline."""
    reuse: dict[str, Any] = {"keepalive_timeout": IDLE_S} if keeps_connections else {"force_close": True}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **reuse),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        read_bufsize=READ_BUFFER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


def is_shortage(error: aiohttp.ClientError) -> bool:
    """Tells whether a connection has failed for lack of descriptors or ports, which says nothing of the engine."""
    shortages = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
    return isinstance(error, aiohttp.ClientConnectorError) and error.errno in shortages


def url_on(upstream: Upstream, request: web.BaseRequest) -> URL:
    """Whichever host the request names."""
    asked = request.rel_url
    return URL.build(
        scheme="http",
        authority=str(upstream.address),
        path=asked.raw_path,
        query_string=asked.raw_query_string,
        encoded=True,
    )


def end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    named = {name.strip().lower() for value in headers.getall("Connection", ()) for name in value.split(",")}
    dropped = _OF_ONE_HOP | named
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def headers_for_engine(request: web.BaseRequest, key: str | None) -> CIMultiDict[str]:
    """A `key` takes the place of the client's."""
    headers = end_to_end(request.headers)
    if key is not None:
        headers.popall("X-Api-Key", None)
        headers["Authorization"] = f"Bearer {key}"
    for name in {name.lower() for name in headers if name.lower().startswith("x-tidegate-")}:
        del headers[name]
    headers["X-Forwarded-For"] = ", ".join([*headers.getall("X-Forwarded-For", ()), request.remote or "unknown"])
    if request.secure:  # or the engine's redirects would lead to plain HTTP
        headers["X-Forwarded-Proto"] = "https"
    return headers
