"""One client's connection: the limits on its headers, and on how slowly it may write and read."""

import asyncio
import logging
from typing import Any

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from smg._core import Reply
from smg.api.openai.errors import error_body
from smg.config import Config
from smg.errors import GatewayError, Kind

_MAX_HEADERS = 128
_MAX_HEADER_BYTES = 16 << 10  # of one header, and of the request line
_log = logging.getLogger(__name__)


class ClientConnection(web.RequestHandler):
    """Slows the reply of a client that reads slowly, and drops one that has stopped reading or writing."""

    __slots__ = ("_head_check", "_stall_check", "_upload", "config", "reply")

    def __init__(self, server: web.Server, config: Config) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=config.client_idle_timeout_secs,
            max_headers=_MAX_HEADERS,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            auto_decompress=False,  # it would inflate the bodies of refused requests too, and on the loop
        )
        self.config = config
        self._head_check: asyncio.TimerHandle | None = None
        self._stall_check: asyncio.TimerHandle | None = None
        self.reply: Reply | None = None
        self._upload: StreamReader | None = None

    def await_upload(self, body: StreamReader | None) -> None:
        """Only the parser's error can queue behind an unfinished body, and aiohttp does not tell the body's reader."""
        self._upload = body
        if body and self._messages and not body.is_eof():
            body.set_exception(web.RequestPayloadError())

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._messages:
            if self._head_check:
                self._head_check.cancel()
                self._head_check = None
            if self._upload:
                self.await_upload(self._upload)
        elif self._waiter and not self._head_check:
            self._head_check = self._loop.call_later(self.config.client_header_timeout_secs, self._drop_slow_head)

    def _drop_slow_head(self) -> None:
        self._head_check = None
        if self.transport and self._waiter and not self._messages:
            limit = f"{self.config.client_header_timeout_secs:g} s (--client-header-timeout-secs)"
            body = _encoded(GatewayError(Kind.TOO_SLOW, f"The request's headers took longer than {limit}."))
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 408 Request Timeout\r\n{head}\r\n\r\n".encode() + body)
            self.force_close()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """The parser's own message quotes the line at fault, which may hold a key."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            problem = f"has a header or a URL over the limit of {_MAX_HEADER_BYTES >> 10} kB"
        elif exc.message.startswith("Too many headers"):
            problem = f"has more headers than the limit of {_MAX_HEADERS}"
        else:
            problem = "is not valid HTTP/1.1"
        _log.debug("A request %s", problem)
        body = _encoded(GatewayError(Kind.INVALID, f"The request {problem}."))
        response = web.Response(status=400, body=body, content_type="application/json")
        response.force_close()
        return response

    def log_exception(self, *args: Any, **options: Any) -> None:
        """Discarding the rest of a broken body fails, which is no news."""
        if not isinstance(options.get("exc_info"), (web.RequestPayloadError, HttpProcessingError)):
            super().log_exception(*args, **options)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.reply:
            self.reply.pause()
        self.expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_check:
            self._stall_check.cancel()
            self._stall_check = None
        self.expect_reading()
        if self.reply:
            self.reply.resume()

    def force_close(self) -> None:
        self.expect_reading()
        super().force_close()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        for check in (self._head_check, self._stall_check):
            if check:
                check.cancel()

    def expect_reading(self) -> None:
        """Drops the client unless it keeps taking what was written. Closing alone would wait for it for ever."""
        if self.transport and not self._stall_check:
            self._check_progress(self.transport, None)

    def _check_progress(self, transport: asyncio.Transport, unsent_before: int | None) -> None:
        self._stall_check = None
        if (unsent := transport.get_write_buffer_size()) == unsent_before:
            transport.abort()
        elif unsent:
            delay = self.config.client_stall_timeout_secs
            self._stall_check = self._loop.call_later(delay, self._check_progress, transport, unsent)


def _encoded(error: GatewayError) -> bytes:
    return msgspec.json.encode(error_body(error))
