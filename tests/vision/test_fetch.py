"""Every connection here goes to a server that the test started on loopback."""

import asyncio
import base64
import gzip
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest
import uvloop
from aiohttp import web
from aiohttp.abc import AbstractResolver

from smg._core import blake3_hex
from smg.errors import GatewayError
from smg.vision import download
from smg.vision.fetch import ImageFetcher
from smg.vision.limits import FetchLimits
from tests.support.pictures import data_url, photo, saved

JPEG = saved(photo(40, 30), "JPEG")
BASE64 = base64.b64encode(JPEG).decode()


class LoopbackResolver(AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        if host == "missing.test":
            raise OSError("no such name")
        address = "127.0.0.2" if host == "inner.test" else "127.0.0.1"
        return [{"hostname": host, "host": address, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


class Site:
    def __init__(self):
        self.requests, self.pair, self.hung_up = [], asyncio.Barrier(2), asyncio.Event()

    async def answer(self, request):
        self.requests.append(request)
        match request.path:
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"], "Set-Cookie": "a=b"})
            case "/circle":
                return web.Response(status=307, headers={"Location": "circle"})
            case "/absent":
                return web.Response(status=404, body=JPEG)
            case "/compressed":
                return web.Response(body=gzip.compress(bytes(1 << 22)), headers={"Content-Encoding": "gzip"})
            case "/cut":
                request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n" + JPEG)
                request.transport.close()
            case "/pair":
                await self.pair.wait()
            case "/stall":
                try:
                    await self.pair.wait()
                    await asyncio.Event().wait()
                finally:
                    self.hung_up.set()
            case "/fail-in-pair":
                await self.pair.wait()
                return web.Response(status=500)
        return web.Response(body=JPEG, content_type="text/plain")


@asynccontextmanager
async def serving(address="127.0.0.1"):
    site = Site()
    runner = web.ServerRunner(web.Server(site.answer, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, address, 0).start()
    site.port = runner.addresses[0][1]
    try:
        yield site
    finally:
        await runner.cleanup()


async def fetch(*urls, private=True, domains=(), **limits):
    fetcher = ImageFetcher(private, domains, FetchLimits(**limits), LoopbackResolver())
    try:
        return await fetcher.fetch(urls)
    finally:
        await fetcher.close()


async def refusal(*urls, **options):
    with pytest.raises(GatewayError) as caught:
        await fetch(*urls, **options)
    assert caught.value.status == 400
    return caught.value.message


def from_site(action, *urls, **options):
    """The outcome of `fetch` or `refusal`, and the requests that the site saw."""

    async def run():
        async with serving() as site:
            return await action(*(url.replace("PORT", str(site.port)) for url in urls), **options), site.requests

    return uvloop.run(run())


SPELLINGS = {
    "wrong type": "data:image/png;base64," + BASE64,
    "no type": "data:;base64," + BASE64,
    "parameters": "data:image/jpeg;charset=utf-8;name=é.jpg;base64," + BASE64,
    "capitals and spaces": " DATA:IMAGE/JPEG; BASE64, " + BASE64 + "\n",
    "wrapped": "data:image/jpeg;base64," + base64.encodebytes(JPEG).decode(),
    "url-safe and unpadded": "data:image/jpeg;base64," + base64.urlsafe_b64encode(JPEG).decode().rstrip("="),
    "escaped base64": "data:image/jpeg;base64," + quote(BASE64, safe=""),
    "escaped bytes": "data:image/jpeg," + quote(JPEG),
    "bare": BASE64,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_inline_images(spelling):
    (file,) = uvloop.run(fetch(SPELLINGS[spelling]))
    assert (file.data, file.digest, file.size) == (JPEG, blake3_hex(JPEG), (40, 30))
    assert file.data_url() == "data:image/jpeg;base64," + BASE64


@pytest.mark.parametrize(
    ("url", "limits", "reason"),
    [
        ("", {}, "is empty"),
        ("data:image/png;base64,", {}, "is empty"),
        ("data:image/png;base64,a*b", {}, "not valid base64"),
        ("data:image/png;base64,\ud800", {}, "not valid base64"),
        (data_url(b"not an image"), {}, "supported format"),
        ("ftp://images.test/a.png", {}, "is not an http(s) URL"),
        ("http://", {}, "malformed URL"),
        ("http://[oops/a.png", {}, "malformed URL"),
        ("http://images.test:99999/", {}, "malformed URL"),
        ("http://images.test/" + "a" * 20000, {}, "characters"),
        ("http://missing.test/", {}, "does not resolve"),
        (data_url(JPEG + b"!"), {"image_bytes": len(JPEG)}, f"limit of {len(JPEG):,} bytes"),
        ("A" * 100_000, {"image_bytes": len(JPEG)}, f"limit of {len(JPEG):,} bytes"),
        (data_url(saved(photo(40, 31))), {"pixels": 1200}, "limit of 1,200 pixels"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_says_which_image_and_why(url, limits, reason):
    message = uvloop.run(refusal(BASE64, url, **limits))
    assert message.startswith("Image 2 ") and reason in message


def test_the_limits_on_a_whole_request():
    assert len(uvloop.run(fetch(BASE64, BASE64, images=2, request_bytes=2 * len(JPEG)))) == 2
    assert "3 images; the limit is 2" in uvloop.run(refusal(BASE64, BASE64, BASE64, images=2))
    assert "request's images past" in uvloop.run(refusal(BASE64, data_url(JPEG), request_bytes=2 * len(JPEG) - 1))


def test_local_files_are_not_read(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(JPEG)
    for url in str(path), path.as_uri():
        assert "local files are never read" in uvloop.run(refusal(url))
    assert "not http or https" in from_site(refusal, f"http://a.test:PORT/redirect?to={path.as_uri()}")[0]


def test_downloads_run_at_once_and_keep_their_order():
    other = saved(photo(3, 3), "PNG")
    files, _ = from_site(fetch, "http://a.test:PORT/pair", data_url(other), "HTTP://127.0.0.1:PORT/pair", seconds=5)
    assert [file.data for file in files] == [JPEG, other, JPEG]


def test_a_redirect_is_followed_without_cookies():
    (file,), requests = from_site(fetch, "http://a.test:PORT/redirect?to=/picture", redirects=1)
    assert file.data == JPEG and requests[1].path == "/picture" and not requests[1].cookies


def test_a_signed_url_is_sent_as_given_and_a_raw_one_is_quoted():
    signed = "/a%2Fb?signature=x%2Fy%3D%7E"
    _, requests = from_site(fetch, "http://a.test:PORT" + signed, "http://a.test:PORT/é b")
    assert {request.raw_path for request in requests} == {signed, "/%C3%A9%20b"}


@pytest.mark.parametrize(
    ("path", "limits", "reason", "count"),
    [
        ("absent", {}, "answered 404", 1),
        ("circle", {}, "more than 5 redirects", 6),
        ("cut", {}, "cut short", 1),
        ("compressed", {"image_bytes": 100_000}, "limit of 100,000 bytes", 1),
        ("stall", {"seconds": 0.5}, "within 0.5 seconds", 1),
    ],
)
def test_a_bad_server(path, limits, reason, count):
    message, requests = from_site(refusal, f"http://a.test:PORT/{path}?secret", **limits)
    assert reason in message and "secret" not in message and len(requests) == count


def test_one_failure_ends_the_other_downloads():
    async def run():
        fetcher = ImageFetcher(True, [])
        async with serving() as site:
            with pytest.raises(GatewayError, match=r"Image 2 .* 500"):
                await fetcher.fetch([f"http://127.0.0.1:{site.port}/{path}" for path in ("stall", "fail-in-pair")])
            await asyncio.wait_for(site.hung_up.wait(), 5)
        await fetcher.close()

    uvloop.run(run())


@pytest.mark.parametrize("host", ["127.0.0.1", "looks-public.test", "[::ffff:127.0.0.1]", "2130706433", "127.1"])
def test_loopback_is_refused_by_default(host):
    message, requests = from_site(refusal, f"http://{host}:PORT/", private=False)
    assert ("--mm-allow-private-media-hosts" in message or "malformed" in message) and not requests


@pytest.mark.parametrize("host", ["127.0.0.2", "inner.test"])
def test_a_public_host_cannot_redirect_to_a_private_one(host, monkeypatch):
    monkeypatch.setattr(download, "is_public", lambda address: address == "127.0.0.1")

    async def run():
        async with serving() as outer, serving("127.0.0.2") as inner:
            url = f"http://outer.test:{outer.port}/redirect?to=http://{host}:{inner.port}/"
            assert "--mm-allow-private-media-hosts" in await refusal(url, private=False)
            assert len(outer.requests) == 1 and not inner.requests

    uvloop.run(run())


def test_which_addresses_are_public():
    """The predicate alone: nothing is connected to."""
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.168.0.1 198.18.0.1 224.0.0.1
        255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fec0::1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1
        64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1 nonsense"""
    public = "93.184.216.34 172.32.0.1 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::93.184.216.34"
    assert [address for address in (private + " " + public).split() if download.is_public(address)] == public.split()


@pytest.mark.parametrize("host", ["a.test", "A.TEST.", "x.cdn.test", "x.y.cdn.test"])
def test_a_listed_domain_is_fetched(host):
    assert from_site(fetch, f"http://{host}:PORT/", domains=["A.test", "*.cdn.test"])[0][0].data == JPEG


@pytest.mark.parametrize(
    ("url", "count"),
    [
        ("http://x.a.test:PORT/", 0),
        ("http://a.test.b.test:PORT/", 0),
        ("http://notcdn.test:PORT/", 0),
        ("http://a.test@b.test:PORT/", 0),
        ("http://a.test:PORT/redirect?to=http://b.test:PORT/", 1),
    ],
)
def test_other_domains_are_refused(url, count):
    message, requests = from_site(refusal, url, domains=["a.test", "*.cdn.test"])
    assert "--mm-allowed-media-domains" in message and len(requests) == count


def test_nothing_heavy_is_imported_before_an_image_is_met():
    program = """
import sys, smg.vision.fetch, smg.vision.processor, smg.engines
assert "PIL" not in sys.modules
import smg.vision.codec
assert not {"numpy", "torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_aiohttp_is_first_imported_for_a_download_and_off_the_loop():
    program = """
import asyncio, sys, threading
from smg.vision.fetch import ImageFetcher

async def run(inline, url):
    importers = []
    sys.addaudithook(lambda event, of: event == "import" and of[0] == "aiohttp" and importers.append(thread()))
    fetcher = ImageFetcher(True, [])
    await fetcher.fetch([inline])
    assert "aiohttp" not in sys.modules
    files = await fetcher.fetch([inline, url + "a", url + "b"])
    assert files[0] == files[1] == files[2] and importers and thread() not in importers
    await fetcher.close()

thread = threading.get_ident
asyncio.run(run(*sys.argv[1:]))
"""

    async def in_a_new_process(url):
        command = [sys.executable, "-c", program, BASE64, url]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True)

    result, requests = from_site(in_a_new_process, "http://127.0.0.1:PORT/")
    assert (result.returncode, result.stderr, len(requests)) == (0, b"", 2)  # an unclosed session would complain


def test_a_repeated_url_is_fetched_once():
    other = saved(photo(8, 8), "PNG")
    files, requests = from_site(fetch, "http://a.test:PORT/", data_url(other), "http://a.test:PORT/")
    assert [file.data for file in files] == [JPEG, other, JPEG] and len(requests) == 1
