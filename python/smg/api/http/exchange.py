"""One HTTP request and its response.

aiohttp parses requests and owns the connection. Responses go straight to its transport, so that
the core can write a token with no Python in between, and a short reply leaves in one write.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from time import perf_counter
from typing import TypeVar, TypeVarTuple

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.helpers import rfc822_formatted_time

from smg._core import Reply
from smg.api.http.connection import ClientConnection
from smg.api.http.upload import receive, too_large
from smg.errors import GatewayError, Kind
from smg.telemetry.record import current

_T = TypeVar("_T")
_More = TypeVarTuple("_More")
_INLINE_BODY_BYTES = 1 << 20
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_EVENT_STREAM = "content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"


class _Written(web.StreamResponse):
    """Tells aiohttp that the response has gone, and whether to keep the connection."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter | None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


_WRITTEN = {keep_alive: _Written(keep_alive) for keep_alive in (False, True)}


class Exchange:
    __slots__ = ("_connection", "_reply", "_transport", "headers", "keep_alive", "request", "status")

    def __init__(self, request: web.BaseRequest) -> None:
        connection, transport = request.protocol, request.transport
        if not isinstance(connection, ClientConnection) or transport is None:
            raise asyncio.CancelledError  # the client has left already
        self.request, self._connection, self._transport = request, connection, transport
        self._reply: Reply | None = None
        self.keep_alive = request.keep_alive
        self.headers: dict[str, str] = {}  # for the response; never a client's text unchecked
        self.status: int | None = None  # once the response has begun

    async def read(self) -> bytes:
        request, megabytes = self.request, self._connection.config.max_body_mb
        if not request.content.is_eof():
            if (request.content_length or 0) > megabytes << 20:
                raise too_large(megabytes)
            if request.version >= HttpVersion11 and request.headers.get("expect", "").lower() == "100-continue":
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await receive(request, self._connection)
        current().received = perf_counter()
        return body

    async def parse(self, parse: Callable[[bytes, *_More], _T], *more: *_More) -> _T:
        """Reads the body. A long one is parsed on a thread, so that streams go on meanwhile."""
        body = await self.read()
        return parse(body, *more) if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(parse, body, *more)

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        head = self._head(status, f"content-type: {content_type}\r\ncontent-length: {len(body)}\r\n")
        self._write(head if self.request.method == "HEAD" else head + body)

    def send_json(self, value: object, status: int = 200) -> None:
        self.send(msgspec.json.encode(value), status)

    def hold(self, reply: Reply) -> None:
        """The reply is closed when the exchange ends."""
        self._reply = reply

    def stream(self, reply: Reply, before_head: Callable[[], None]) -> None:
        """Nothing is sent until the first token, so that an earlier failure still gets its own status."""
        is_chunked = self.request.version >= HttpVersion11

        def head() -> bytes:
            before_head()
            self.keep_alive &= is_chunked
            return self._head(200, _EVENT_STREAM + ("transfer-encoding: chunked\r\n" if is_chunked else ""))

        self._connection.reply = reply
        reply.stream_to(self._transport.write, "chunked" if is_chunked else "sse", head)

    def send_error(self, error: GatewayError, body: object) -> None:
        if self._reply and self._reply.has_begun:
            self._reply.fail(msgspec.json.encode(body).decode())
        elif self.status is None:
            self.close()
            self.keep_alive &= self.request.content.is_eof()  # the rest of the body may never come
            if error.kind in (Kind.BUSY, Kind.UNAVAILABLE):
                self.headers["retry-after"] = "1"
            elif error.kind is Kind.UNAUTHORIZED:
                self.headers["www-authenticate"] = "Bearer"
            self.send_json(body, error.status)

    async def finish(self) -> web.StreamResponse:
        """Waits for a slow client to take its backlog."""
        if self._connection.writing_paused:
            await self.request.writer.drain()
        if not self.keep_alive:
            self._connection.expect_reading()
        return _WRITTEN[self.keep_alive]

    def close(self) -> None:
        if self._reply:
            self._reply.close()
            self._reply = self._connection.reply = None

    def _head(self, status: int, framing: str) -> bytes:
        self.status = status
        if not self.keep_alive:
            self.headers["connection"] = "close"
        elif self.request.version < HttpVersion11:
            self.headers["connection"] = "keep-alive"
        lines = "".join([f"{name}: {value}\r\n" for name, value in self.headers.items()])
        return f"{_STATUS_LINES[status]}date: {rfc822_formatted_time()}\r\n{framing}{lines}\r\n".encode()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)
