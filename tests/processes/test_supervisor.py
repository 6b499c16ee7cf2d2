"""Several processes behave as one gateway."""

import re
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import httpx
import psutil
import pytest

from smg import protos
from tests.support.engines import Vllm
from tests.support.gateway import END, HELLO, eventually, gateway
from tests.support.metrics import Scrape, growth, scrape
from tests.support.processes import channels_of_each, clients_of_each, is_gone, members

CHAT = "/v1/chat/completions"
LIMIT, QUEUE = 4, 2


@pytest.fixture(scope="module")
def shared():
    limits = ("--max-concurrent-requests", str(LIMIT), "--queue-size", str(QUEUE))
    with gateway(
        [Vllm(), Vllm()], "--processes", "2", "--policy", "least_load", "--grpc-port", "0", *limits
    ) as started:
        yield started


@pytest.fixture
def gw(shared):
    shared.say(" a" * 4000, delay=0.02)
    yield shared
    assert eventually(shared.is_idle)


@contextmanager
def held(*clients: httpx.Client) -> Iterator[None]:
    """A stream on each client, which lasts until the block ends."""
    with ExitStack() as stack:
        for client in clients:
            response = stack.enter_context(client.stream("POST", CHAT, json={"messages": HELLO, "stream": True}))
            assert response.status_code == 200
        yield


def loads(client) -> list[int]:
    return [worker["load"] for worker in client.get("/workers").json()["workers"]]


def test_each_process_reports_the_metrics_of_all(gw):
    grown = growth(gw)
    with clients_of_each(gw) as ((first,), (second,)):
        for client in (first, second, second):
            assert client.post(CHAT, json={"messages": HELLO, "max_tokens": 2}).status_code == 200
        assert eventually(lambda: grown("smg_requests_total") == 3) and grown("smg_completion_tokens_total") == 6
        one, other = Scrape(first.get("/metrics")), Scrape(second.get("/metrics"))
    assert one("smg_requests_total") == other("smg_requests_total") and one("smg_processes") == 2
    assert one("smg_worker_healthy") == 2


def test_a_process_routes_by_the_load_that_the_other_made(gw):
    with clients_of_each(gw, 2) as (first, second), held(first[0]):
        assert eventually(lambda: sum(loads(second[0])) == 1)
        busy, idle = sorted(gw.engines, key=lambda engine: -engine.running)
        for _ in range(4):
            second[0].post(CHAT, json={"messages": HELLO, "max_tokens": 1})
        assert (len(busy.requests), len(idle.requests)) == (1, 4)


def test_each_process_serves_grpc_and_an_abort_reaches_the_other(gw):
    def rpc(kind, name, response):
        return kind(f"/sglang.runtime.v1.SglangService/{name}", lambda m: m.SerializeToString(), response.FromString)

    with channels_of_each(gw) as (first, second):
        generate = rpc(first.unary_stream, "TextGenerate", protos.runtime.TextGenerateResponse)
        abort = rpc(second.unary_unary, "Abort", protos.runtime.AbortResponse)
        stream = generate(protos.runtime.TextGenerateRequest(text="Hello", rid="mine", stream=True))
        assert next(stream).text
        assert not abort(protos.runtime.AbortRequest(rid="another")).success
        assert abort(protos.runtime.AbortRequest(rid="mine")).success
        with pytest.raises(grpc.RpcError, match="was aborted"):
            list(stream)


def test_the_limit_and_the_queue_are_the_whole_gateways_and_the_queue_is_in_order(gw):
    def ask(client, word):
        return client.post(CHAT, json={"messages": [{"role": "user", "content": word}], "max_tokens": 1})

    with clients_of_each(gw, LIMIT) as (first, second), ThreadPoolExecutor() as pool, held(first[0], *second[:2]):
        with held(first[1]):
            queued = []
            for client, word in ((second[2], "early"), (first[2], "late")):
                queued.append(pool.submit(ask, client, word))
                assert eventually(lambda: scrape(gw)("smg_requests_queued") == len(queued))
            assert [ask(client, "refused").status_code for client in (first[3], second[3])] == [429, 429]
            served = []
            for engine in gw.engines:
                assert len(engine.requests) < LIMIT
                engine.requests = served
        assert [reply.result().status_code for reply in queued] == [200, 200]
    prompts = [gw.engine.tokenizer.decode(list(request.tokenized.input_ids)) for request in served]
    assert "early" in prompts[0] and "late" in prompts[1]


def test_a_change_of_workers_holds_everywhere_once_it_is_answered(gw):
    extra = Vllm()
    try:
        with clients_of_each(gw) as ((first,), (second,)):
            assert first.post("/workers", json={"url": extra.url}).status_code == 202
            assert second.get("/workers/" + extra.url).status_code == 200
            assert second.post("/workers", json={"url": extra.url, "worker_type": "decode"}).status_code == 400
            assert second.delete("/workers", params={"url": extra.url}).status_code == 202
            assert first.get("/workers/" + extra.url).json().get("draining", True)
            assert eventually(lambda: len(loads(first)) == len(loads(second)) == 2)
    finally:
        extra.stop()


def test_a_dead_process_is_replaced_and_its_counts_are_freed(gw):
    gone, kept = gw.engines
    gw.http.delete("/workers", params={"url": gone.url})
    gw.chat(max_tokens=1)
    with clients_of_each(gw, LIMIT) as (doomed, (survivor, *_)):
        doomed[0].post(CHAT, json={"messages": HELLO, "max_tokens": 1})
        with held(*doomed):
            assert eventually(lambda: loads(survivor) == [LIMIT])
            counted = Scrape(survivor.get("/metrics"))("smg_requests_total")
            members(gw)[0].kill()
            assert eventually(lambda: loads(survivor) == [0] and not kept.running)
            assert survivor.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200
    with clients_of_each(gw) as (_, (replacement,)):
        assert replacement.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200
        assert len(loads(replacement)) == 1
        assert eventually(lambda: Scrape(replacement.get("/metrics"))("smg_requests_total") == counted + 2)
        replacement.post("/workers", json={"url": gone.url})
    gw.http.close()  # its connection may have been to the dead process
    gw.http = httpx.Client(base_url=gw.url)


def test_a_second_gateway_does_not_quietly_share_the_port(gw):
    flags = ["--processes", "2", "--port", str(gw.http.base_url.port)]
    ended = subprocess.run([sys.executable, "-m", "smg.serve", *flags], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "Cannot listen" in ended.stderr


def test_a_member_that_cannot_start_ends_the_gateway_with_its_reason(tmp_path):
    flags = ["--processes", "2", "--port", "0", "--tokenizer-path", str(tmp_path)]
    ended = subprocess.run([sys.executable, "-m", "smg.serve", *flags], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and ended.stderr.count(str(tmp_path)) == 1 and "Traceback" not in ended.stderr


def test_port_0_is_one_port_and_members_do_not_outlive_a_killed_supervisor(tmp_path):
    engine, log = Vllm(), tmp_path / "log"
    flags = ["--processes", "2", "--port", "0", "--prometheus-port", "0", "--worker-urls", engine.url]
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "smg.serve", *flags], stdout=output, stderr=output)
    try:
        assert eventually(lambda: log.read_text().count("Metrics are on") == 2 and "Ready" in log.read_text(), 120)
        port = int(re.search(r"Listening on http://127.0.0.1:(\d+)", log.read_text())[1])
        children = psutil.Process(process.pid).children()
        one, other = ({c.laddr.port for c in child.net_connections() if c.status == "LISTEN"} for child in children)
        assert one == other and port in one and len(one) == 2
        process.send_signal(signal.SIGKILL)
        assert eventually(lambda: all(map(is_gone, children)), 30)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    finally:
        process.kill()
        process.wait()
        engine.stop()


def test_one_process_runs_none_of_this():
    with gateway([Vllm()]) as alone:
        alone.say(END)
        assert alone.chat().finish == "stop" and not psutil.Process(alone.process.pid).children()
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):  # noqa: PT012
            rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            rival.bind(("127.0.0.1", alone.http.base_url.port))
