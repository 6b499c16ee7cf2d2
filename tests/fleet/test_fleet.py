"""Health, the breaker, load, membership and admission, seen from outside."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tests.support.engines import Sglang, Trtllm, Vllm
from tests.support.gateway import END, HELLO, eventually, free_port, gateway

CHAT = "/v1/chat/completions"


def readiness(gw):
    return gw.http.get("/readiness").status_code


def status(gw):
    return gw.post(CHAT, messages=HELLO).status_code


def test_a_worker_may_start_late_die_and_return_as_another_engine():
    port = free_port()
    with gateway([], "--worker-urls", f"grpc://127.0.0.1:{port}", wait=False) as gw:
        assert (readiness(gw), status(gw), gw.http.get("/liveness").status_code) == (503, 503, 200)
        for kind in (Sglang, Vllm):
            gw.engines[:] = [kind(port=port)]
            assert eventually(lambda: readiness(gw) == 200, 30) and status(gw) == 200
            gw.engine.stop()
            assert eventually(lambda: readiness(gw) == 503) and status(gw) == 503
        gw.engines[:] = [Trtllm(port=port)]
        assert status(gw) == 200  # a request does not wait for the worker's turn to be dialled


def test_a_worker_that_says_it_is_unwell_gets_no_requests():
    with gateway([Vllm()], "--health-check-interval-secs", "0.05") as gw:
        for state, expected in ((HealthCheckResponse.NOT_SERVING, 503), (HealthCheckResponse.SERVING, 200)):
            gw.engine.health.set(gw.engine.service.full_name, state)
            assert eventually(lambda: readiness(gw) == expected) and status(gw) == expected  # noqa: B023


def test_the_breaker_counts_only_the_workers_own_faults():
    with gateway([Vllm()], "--breaker-cooldown-secs", "2") as gw:
        for code, expected in ((grpc.StatusCode.INVALID_ARGUMENT, 400), (grpc.StatusCode.RESOURCE_EXHAUSTED, 429)):
            gw.say("x", fail=code)
            assert {status(gw) for _ in range(20)} == {expected}
        gw.say("x", fail=grpc.StatusCode.INTERNAL)
        assert [status(gw) for _ in range(11)] == [502] * 10 + [503]
        assert gw.workers()[0]["breaker"] == "open"
        gw.say("ok", END)
        assert eventually(lambda: status(gw) == 200) and gw.workers()[0]["breaker"] == "closed"


def test_load_counts_what_is_held_and_nothing_that_was_cancelled():
    with gateway([Vllm()], "--health-check-interval-secs", "0.01") as gw, contextlib.ExitStack() as held:
        gw.say(" a" * 4000, delay=0.2)
        for _ in range(3):
            held.enter_context(gw.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}))
        for _ in range(100):
            with pytest.raises(httpx.TimeoutException):
                gw.http.post(CHAT, json={"messages": HELLO}, timeout=httpx.Timeout(10, read=0.01))
        assert eventually(lambda: gw.workers()[0]["load"] == gw.engine.running == 3)
        assert gw.workers()[0]["breaker"] == "closed"
        held.close()
        assert eventually(gw.is_idle)


def test_a_hot_prefix_makes_no_hot_worker():
    with gateway([Vllm() for _ in range(4)]) as gw, ThreadPoolExecutor(100) as pool:
        gw.say("a", delay=1.0)
        messages = [{"role": "system", "content": "rule " * 500}, *HELLO]
        list(pool.map(lambda _: gw.chat(messages=messages, max_tokens=1), range(200)))
        assert all(10 <= len(engine.requests) <= 100 for engine in gw.engines)


def test_a_routing_key_keeps_to_one_worker():
    with gateway([Vllm() for _ in range(3)], "--policy", "consistent_hashing") as gw:
        homes = []
        for key in map(str, range(12)):
            gw.say(END)
            gw.post("/v1/completions", prompt="one", prompt_cache_key=key)
            gw.http.post("/generate", json={"text": "another"}, headers={"x-smg-routing-key": key})
            homes.append(tuple(len(engine.requests) for engine in gw.engines))
        assert all(2 in home for home in homes) and len(set(homes)) > 1


def test_a_batch_spreads_over_ranks_unless_the_caller_names_one():
    with gateway([Vllm(server={"data_parallel_size": 4})], "--dp-aware") as gw:
        gw.say("ok", END, delay=0.2)
        gw.choices("/v1/completions", False, prompt=[f"{i} " * 30 for i in range(32)])
        assert {request.data_parallel_rank for request in gw.engine.requests} == {0, 1, 2, 3}
        gw.say(END)
        gw.post("/generate", text=["a", "b"], routed_dp_rank=2)
        assert [request.data_parallel_rank for request in gw.engine.requests] == [2, 2]
        assert gw.post("/generate", text="a", routed_dp_rank=4).status_code == 400


def test_workers_are_added_and_drained():
    with gateway([Vllm()]) as gw, ThreadPoolExecutor(1) as pool:
        gw.say(" a" * 50, END, delay=0.04)
        reply = pool.submit(gw.chat, True)
        assert eventually(lambda: gw.engine.sent)
        gw.engines.append(added := Sglang())
        assert gw.post("/workers", url=added.url).status_code == 202
        assert gw.http.delete(f"/workers/{quote(gw.engine.url, safe='')}").json()["draining"]
        assert eventually(lambda: status(gw) == 200) and added.requests and len(gw.engine.requests) == 1
        assert reply.result().text == " a" * 50
        assert eventually(lambda: [worker["url"] for worker in gw.workers()] == [added.url])
        assert gw.http.delete("/workers", params={"url": gw.engine.url}).status_code == 404
        assert gw.post("/workers", url="localhost").status_code == 400


class Reporting(Vllm):
    def GetLoads(self, request, context):
        return self.pb.GetLoadsResponse(loads=[{"num_running_reqs": 3, "token_usage": 0.5}])

    def FlushCache(self, request, context):
        self.requests.append(request)
        return self.message("FlushCacheResponse")(success=True)


def test_loads_and_flushes_are_reported_by_worker():
    with gateway([Reporting(), Trtllm()]) as gw:
        first, second = gw.http.get("/get_loads").json()["workers"]
        assert first["ranks"] == [{"dp_rank": 0, "num_running_reqs": 3, "num_waiting_reqs": 0, "token_usage": 0.5}]
        assert "TensorRT-LLM has no load report" in second["error"]
        assert [worker["flushed"] for worker in gw.post("/flush_cache").json()["workers"]] == [True, False]
        assert len(gw.engine.requests) == 1


def test_requests_queue_and_then_are_refused():
    flags = ("--max-concurrent-requests", "1", "--queue-size", "1", "--queue-timeout-secs", "2")
    with gateway([Vllm()], *flags) as gw, ThreadPoolExecutor(2) as pool:
        gw.say(" a" * 4000, delay=0.05)
        with gw.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}):
            refused = list(pool.map(lambda _: gw.post(CHAT, messages=HELLO), range(2)))
            assert [(response.status_code, response.headers["retry-after"]) for response in refused] == [(429, "1")] * 2
            assert sorted("--queue-size" in response.text for response in refused) == [False, True]
            gw.say("ok", END)
            queued = pool.submit(gw.chat)
        assert queued.result().text == "ok"
