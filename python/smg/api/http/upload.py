"""Receives a request's body, within its limits, and undoes its compression and its charset."""

import asyncio
import zlib
from contextlib import suppress

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from smg.api.http.connection import ClientConnection
from smg.errors import GatewayError, Kind

_MIN_PROGRESS_BYTES = 4096  # in each --client-stall-timeout-secs
_MAX_GZIP_MEMBERS = 64
# Not Python's whole list, which has codecs that take quadratic time. Senders mean Windows' Latin-1, as browsers do.
_CHARSETS = {
    **dict.fromkeys(("iso-8859-1", "latin1"), "cp1252"),
    **dict.fromkeys(("gb2312", "gbk"), "gb18030"),
    **{name: name for name in ("big5", "euc-jp", "euc-kr", "gb18030", "iso-8859-2", "iso-8859-15", "shift_jis")},
    **{f"windows-125{digit}": f"cp125{digit}" for digit in range(9)},
}


def too_large(megabytes: int) -> GatewayError:
    return GatewayError(Kind.TOO_LARGE, f"The request body is over the limit of {megabytes} MB (--max-body-mb).")


async def receive(request: web.BaseRequest, connection: ClientConnection) -> bytes:
    content, headers, megabytes = request.content, request.headers, connection.config.max_body_mb
    body = content.read_nowait() if content.is_eof() else await _await_rest(content, connection)
    if len(body) > megabytes << 20:
        raise too_large(megabytes)
    if "content-encoding" in headers and (coding := headers["content-encoding"].lower()) not in ("", "identity"):
        body = await asyncio.to_thread(_inflate, body, coding, megabytes)
    if ";" in headers.get("content-type", "") and (codec := _CHARSETS.get((request.charset or "").lower())):
        return _as_utf8(body, codec)
    return body


async def _await_rest(content: StreamReader, connection: ClientConnection) -> bytes:
    megabytes, patience = connection.config.max_body_mb, connection.config.client_stall_timeout_secs
    chunks, size, due = [], 0, _MIN_PROGRESS_BYTES
    connection.await_upload(content)
    try:
        async with asyncio.timeout(patience) as deadline:
            while not content.at_eof():
                if size >= due:
                    due = size + _MIN_PROGRESS_BYTES
                    deadline.reschedule(asyncio.get_running_loop().time() + patience)
                chunks.append(chunk := await content.readany())
                if (size := size + len(chunk)) > megabytes << 20:
                    raise too_large(megabytes)
    except TimeoutError:
        limit = f"{_MIN_PROGRESS_BYTES >> 10} kB in {patience:g} s (--client-stall-timeout-secs)"
        raise GatewayError(Kind.TOO_SLOW, f"The request body came more slowly than {limit}.") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise GatewayError(Kind.INVALID, "The request body is not framed as its headers say.") from None
    finally:
        connection.await_upload(None)
    return b"".join(chunks)


def _inflate(data: bytes, coding: str, megabytes: int) -> bytes:
    if coding not in ("gzip", "x-gzip", "deflate"):
        raise GatewayError(Kind.INVALID, f"The content encoding {coding[:40]!a} is not supported. Use gzip.")
    # Some senders of "deflate" leave out zlib's header.
    is_bare = coding == "deflate" and (int.from_bytes(data[:2]) % 31 != 0 or int.from_bytes(data[:1]) & 15 != 8)
    parts, room = [], megabytes << 20
    with suppress(zlib.error):
        for _ in range(_MAX_GZIP_MEMBERS):
            member = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else zlib.MAX_WBITS | 32)
            parts.append(member.decompress(data, room + 1))
            if (room := room - len(parts[-1])) < 0:
                raise too_large(megabytes)
            if not member.eof:
                break
            if not (data := member.unused_data):
                return b"".join(parts)
    raise GatewayError(Kind.INVALID, f"The request body is not valid {coding}, which its headers say it is.")


def _as_utf8(body: bytes, codec: str) -> bytes:
    """Valid UTF-8 is left alone: some libraries label every body ISO-8859-1, and other text is rarely valid."""
    for candidate in ("utf-8", codec):
        with suppress(UnicodeError):
            return body.decode(candidate).encode()
    return body
