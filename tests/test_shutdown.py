import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from smg import protos
from tests.support.engines import Vllm
from tests.support.gateway import END, HELLO, events, eventually, gateway
from tests.support.metrics import scrape
from tests.support.processes import is_gone

CHAT = "/v1/chat/completions"
any_number_of_processes = pytest.mark.parametrize("processes", ["1", "2"])


def terminate(gw) -> list[psutil.Process]:
    """Signals every process, as systemd does, and returns the children once all have heard."""
    children = psutil.Process(gw.process.pid).children()
    for process in (*children, gw.process):
        process.send_signal(signal.SIGTERM)
    assert eventually(lambda: gw.log.count("Shutting down") + sum(map(is_gone, children)) >= max(1, len(children)))
    return children


def begin_post(gw, body: dict, withheld: int = 0) -> tuple[socket.socket, bytes]:
    """A client with a small window, which has sent all but the last bytes of its request."""
    client, data = socket.socket(), json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(120)
    client.connect(("127.0.0.1", gw.http.base_url.port))
    head = f"POST {CHAT} HTTP/1.0\r\ncontent-length: {len(data)}\r\n\r\n".encode()
    client.sendall(head + data[: len(data) - withheld])
    return client, data[len(data) - withheld :]


def read_all(client: socket.socket) -> bytes:
    with client, client.makefile("rb") as file:
        return file.read()


def test_running_queued_and_half_read_requests_finish_and_new_ones_are_refused():
    with gateway([Vllm()], "--max-concurrent-requests", "1") as gw, ThreadPoolExecutor() as pool:
        gw.say(" a" * 4000, delay=0.02)
        uploading, rest = begin_post(gw, {"messages": HELLO, "max_tokens": 2}, withheld=5)
        with gw.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as running:
            queued = pool.submit(gw.chat, max_tokens=3)
            assert eventually(lambda: scrape(gw)("smg_requests_queued") == 1)
            terminate(gw)
            assert (gw.http.get("/readiness").status_code, gw.http.get("/liveness").status_code) == (503, 200)
            refused = gw.post(CHAT, messages=HELLO)
            assert (refused.status_code, refused.headers["connection"]) == (503, "close")
            assert refused.json()["error"]["code"] == "shutting_down" and running.status_code == 200
        assert queued.result().text == " a a a" and gw.process.poll() is None
        uploading.sendall(rest)
        assert b'"content":" a a"' in read_all(uploading) and gw.process.wait(60) == 0


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_slow_client_gets_its_backlog(stream):
    with gateway([Vllm()]) as gw:
        gw.say(" a" * 6000, END, per_chunk=500, logprobs=[-1.0] * 20)  # more than the kernel's buffers hold
        client, _ = begin_post(gw, {"messages": HELLO, "stream": stream, "logprobs": True, "top_logprobs": 20})
        assert eventually(lambda: gw.engine.sent > 6000 and gw.is_idle(), 60)
        terminate(gw)
        assert not eventually(lambda: gw.process.poll() is not None, 0.5)
        body = read_all(client).partition(b"\r\n\r\n")[2]
        assert body.endswith(b"data: [DONE]\n\n") if stream else json.loads(body)["usage"]["completion_tokens"] == 6001
        assert gw.process.wait(60) == 0


@any_number_of_processes
def test_replies_that_outlast_the_grace_period_end_with_an_error(processes):
    with (
        gateway([Vllm()], "--shutdown-grace-secs", "0.3", "--processes", processes) as gw,
        ThreadPoolExecutor() as pool,
    ):
        gw.say(" a" * 4000, delay=0.05)
        streamed, whole = (pool.submit(gw.post, CHAT, messages=HELLO, stream=stream) for stream in (True, False))
        assert eventually(lambda: scrape(gw)("smg_requests_running") == 2 and gw.engine.sent > 10)
        children = terminate(gw)
        assert (
            events(streamed.result())[-1]["error"]["code"] == whole.result().json()["error"]["code"] == "shutting_down"
        )
        assert whole.result().status_code == 503
        assert gw.process.wait(60) == 0 and all(map(is_gone, children)) and eventually(lambda: not gw.engine.running)


def test_late_anthropic_and_grpc_streams_get_their_own_errors_and_a_client_that_never_reads_is_left():
    with gateway([Vllm()], "--shutdown-grace-secs", "0.3", "--grpc-port", "0") as gw, ThreadPoolExecutor() as pool:
        gw.say(" a" * 6000, END, per_chunk=500, logprobs=[-1.0] * 20)
        deaf, _ = begin_post(gw, {"messages": HELLO, "logprobs": True, "top_logprobs": 20})
        assert eventually(lambda: gw.engine.sent > 6000 and gw.is_idle(), 60)
        gw.say(" a" * 4000, delay=0.05)
        messages = pool.submit(gw.post, "/v1/messages", messages=HELLO, max_tokens=4000, stream=True)
        assert eventually(lambda: gw.engine.sent > 10, 60)
        with deaf, grpc.insecure_channel(re.search(r"Listening on grpc://(\S+)", gw.log)[1]) as channel:
            generate = channel.unary_stream("/sglang.runtime.v1.SglangService/TextGenerate")
            rpc = generate(protos.runtime.TextGenerateRequest(text="Hello", stream=True).SerializeToString())
            next(rpc)
            terminate(gw)
            with pytest.raises(grpc.RpcError, match="shutdown-grace-secs"):
                list(rpc)
            assert rpc.code() == grpc.StatusCode.UNAVAILABLE and gw.process.wait(60) == 0
        last = events(messages.result())[-1]
        assert last["type"] == "error" and "--shutdown-grace-secs" in last["error"]["message"]


@any_number_of_processes
def test_during_the_delay_requests_are_served_and_a_second_signal_does_not_wait(processes):
    with gateway([Vllm()], "--shutdown-delay-secs", "600", "--processes", processes) as gw:
        gw.say("ok", END)
        terminate(gw)
        assert httpx.get(f"{gw.url}/readiness").status_code == 503
        served = gw.post(CHAT, messages=HELLO)
        assert (served.status_code, served.headers["connection"]) == (200, "close")
        gw.process.send_signal(signal.SIGINT)
        assert gw.process.wait(60) == 0
