"""/v1/embeddings, /v1/classify and /v1/rerank, from outside."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import grpc
import openai
import pytest
from tokenizers import Tokenizer

from tests.support.engines import Script, Trtllm, Vllm
from tests.support.gateway import eventually, gateway
from tests.support.metrics import growth
from tests.support.models import CHAT_MODEL, hub_dir
from tests.support.pooling import EMBEDDER, PoolingSglang, PoolingVllm

CONTEXT = 512
LIMITS = {"max_req_input_len": CONTEXT + 1}  # SGLang takes only what is shorter
CLS, SEP, A, B = 101, 102, 1037, 1038
RERANK = {"model": "reranker", "query": "a", "documents": ["b", "b b b", {"text": "b b"}]}


@pytest.fixture(scope="module")
def started():
    engines = [
        PoolingSglang("embedder", model=LIMITS),
        PoolingSglang("reranker", ["score"], model=LIMITS),
        PoolingSglang("classifier", ["bad", "fair", "good"]),
        PoolingSglang("tagger", ["x", "y"], "multi_label_classification"),
        PoolingVllm("vllm"),
        PoolingVllm("vllm-head", ["score"]),
        Vllm("chat"),
        Trtllm(),
        PoolingVllm("twice"),
        PoolingSglang("twice"),
    ]
    with gateway(engines, "--policy", "round_robin") as gw:
        yield gw


@pytest.fixture
def gw(started):
    for engine in started.engines:
        engine.reset()
    return started


def worker(gw, name):
    return next(engine for engine in gw.engines if engine.name == name)


def sent(gw, name="embedder"):
    return sorted(list(request.tokenized.input_ids) for request in worker(gw, name).requests)


def embed(gw, given, model="embedder", **options):
    return gw.post("/v1/embeddings", model=model, input=given, **options)


def vectors(response):
    assert response.status_code == 200, response.text
    return [item["embedding"] for item in response.json()["data"]]


def problem(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


@pytest.mark.parametrize("model", ["embedder", "vllm"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a b", [[4, A, -2]]),
        (["b", "a a"], [[3, B, -2], [4, A, -2]]),
        ([5, 6], [[2, 6, -2]]),
        ([[5, 6, 7], [8, 9]], [[3, 6, -2], [2, 9, -2]]),
    ],
)
@pytest.mark.parametrize("encoding", ["float", openai.omit], ids=["float", "base64"])
def test_the_official_client_gets_each_inputs_vector(gw, model, given, expected, encoding):
    client = openai.OpenAI(base_url=f"{gw.url}/v1", api_key="unused", max_retries=0)
    reply = client.embeddings.create(model=model, input=given, encoding_format=encoding)
    assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(expected))
    assert reply.model == model
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(vector[0] for vector in expected)


def test_base64_is_little_endian_float32(gw):
    gw.engine.vector = lambda _: [1, -2]
    assert vectors(embed(gw, "a", encoding_format="base64")) == ["AACAPwAAAMA="]


def test_fewer_dimensions_are_the_leading_ones_at_unit_length(gw):
    gw.engine.vector = lambda _: [3, 4, 12]
    assert vectors(embed(gw, "a", dimensions=2)) == [[0.6, 0.8]]
    assert "have 3" in problem(embed(gw, "a", dimensions=4))


def test_the_tokenizers_own_padding_is_not_obeyed_and_sglang_gets_type_ids(gw):
    embed(gw, "a b")
    embed(gw, "a", add_special_tokens=True)
    embed(gw, "b b", add_special_tokens=False)
    assert sent(gw) == [[CLS, A, SEP], [CLS, A, B, SEP], [B, B]]
    assert [request.token_type_ids for request in gw.engine.requests] == [[0] * 4, [0] * 3, [0] * 2]


def test_a_batch_keeps_its_order_and_its_bound(gw):
    gw.engine.gate.clear()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(embed, gw, [[CLS, index] for index in range(300)])
        assert eventually(lambda: gw.engine.running >= 100)
        assert sum(each["load"] for each in gw.workers()) == 128
        gw.engine.gate.set()
    assert [vector[1] for vector in vectors(waiting.result())] == list(range(300)) and eventually(gw.is_idle)


def test_a_client_that_leaves_ends_its_batch(gw):
    gw.engine.gate.clear()
    with closing(HTTPConnection(gw.url.removeprefix("http://"))) as client:
        client.request("POST", "/v1/embeddings", json.dumps({"model": "embedder", "input": ["a"] * 3}))
        assert eventually(lambda: gw.engine.running == 3)
    assert eventually(gw.is_idle)


def test_input_past_the_context_never_reaches_the_worker(gw):
    assert str(CONTEXT) in problem(embed(gw, [[A, A], [A] * (CONTEXT + 1)]))
    assert "too long" in problem(gw.post("/v1/rerank", **RERANK | {"query": "a " * CONTEXT}))
    assert not sent(gw) and not sent(gw, "reranker")
    assert vectors(embed(gw, [A] * CONTEXT))[0][0] == CONTEXT


@pytest.mark.parametrize(
    ("asked", "length"),
    [
        ({"truncate": True}, CONTEXT),
        ({"truncate": "END"}, CONTEXT),
        ({"truncate_prompt_tokens": -1}, CONTEXT),
        ({"truncate_prompt_tokens": 10**6}, CONTEXT),
        ({"truncate_prompt_tokens": 5}, 5),
    ],
)
def test_truncation_keeps_the_closing_token(gw, asked, length):
    assert embed(gw, ["a " * 600, "b"], **asked).json()["usage"]["prompt_tokens"] == length + 3
    assert sent(gw) == [[CLS, *[A] * (length - 2), SEP], [CLS, B, SEP]]


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        *(("embeddings", {"input": bad}, "input") for bad in ("", [], [""], [[]], ["a", 1], [-1], [10**6], None)),
        ("embeddings", {"input": ["a"] * 4097}, "input"),
        ("embeddings", {"input": " ", "add_special_tokens": False}, "input"),
        ("embeddings", {"encoding_format": "hex"}, "encoding_format"),
        ("embeddings", {"dimensions": 0}, "dimensions"),
        ("embeddings", {"truncate": "START"}, "truncate"),
        ("embeddings", {"truncation_side": "left"}, "truncation_side"),
        ("embeddings", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("embeddings", {"lora_path": "x"}, "lora_path"),
        ("embeddings", {"model": "classifier"}, "model"),
        ("embeddings", {"model": "chat"}, "model"),
        ("classify", {}, "model"),
        ("classify", {"model": "classifier", "use_activation": False}, "use_activation"),
        ("rerank", RERANK | {"model": "embedder"}, "model"),
        ("rerank", RERANK | {"model": "classifier"}, "model"),
        ("rerank", RERANK | {"query": ""}, "query"),
        ("rerank", RERANK | {"documents": []}, "documents"),
        ("rerank", RERANK | {"top_n": 0}, "top_n"),
        ("rerank", RERANK | {"top_n": 1, "top_k": 2}, "top_k"),
        ("rerank", RERANK | {"rank_fields": ["title"]}, "rank_fields"),
        ("completions", {"prompt": "a"}, "model"),
    ],
)
def test_bad_requests_are_refused_by_name(gw, path, body, name):
    assert problem(gw.post(f"/v1/{path}", **{"model": "embedder", "input": "a"} | body)).startswith(f"`{name}`")
    assert not any(engine.requests for engine in gw.engines)


def test_a_query_cannot_be_multiplied_without_bound(gw):
    body = {"model": "tagger", "query": "a " * 8000, "documents": ["b"] * 4096}
    assert "tokens in all" in problem(gw.post("/v1/rerank", **body)) and not sent(gw, "tagger")


def test_classification_is_labelled_from_the_config(gw):
    worker(gw, "classifier").vector = lambda ids: [0, math.log(3), 1000 if B in ids else 0]
    reply = gw.post("/v1/classify", model="classifier", input=["a", "b"]).json()
    assert reply["usage"]["prompt_tokens"] == 6 and reply["data"] == [
        {"index": 0, "label": "fair", "probs": pytest.approx([0.2, 0.6, 0.2]), "num_classes": 3},
        {"index": 1, "label": "good", "probs": [0, 0, 1], "num_classes": 3},
    ]
    worker(gw, "tagger").vector = lambda _: [1, 2]
    assert gw.post("/v1/classify", model="tagger", input="a").json()["data"][0]["probs"] == [sigmoid(1), sigmoid(2)]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_results_come_best_first(gw, path):
    reply = gw.post(path, **RERANK).json()  # a pair's logit is its length
    assert reply["usage"]["total_tokens"] == 18 and reply["results"] == [
        {"index": index, "relevance_score": sigmoid(length), "document": {"text": text}}
        for index, length, text in [(1, 7, "b b b"), (2, 6, "b b"), (0, 5, "b")]
    ]
    for top in ("top_n", "top_k"):
        results = gw.post(path, **RERANK, **{top: 1}, return_documents=False).json()["results"]
        assert results == [{"index": 1, "relevance_score": sigmoid(7)}]


@pytest.mark.parametrize("limit", [None, 8])
def test_a_pair_is_encoded_as_its_tokenizer_does(gw, limit):
    query, document = "Where is Paris?", "Paris is the capital of France."
    tokenizer = Tokenizer.from_file(f"{hub_dir(EMBEDDER)}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit or CONTEXT)
    gw.post("/v1/rerank", model="reranker", query=query, documents=[document], truncate_prompt_tokens=limit)
    [request], expected = worker(gw, "reranker").requests, tokenizer.encode(query, document)
    assert (request.tokenized.input_ids, request.token_type_ids) == (expected.ids, expected.type_ids)


def test_what_an_engine_cannot_do_is_a_400_that_is_not_its_fault(gw):
    grown = growth(gw)
    assert "TensorRT-LLM" in problem(embed(gw, "a", CHAT_MODEL))
    assert "HTTP worker" in problem(gw.post("/v1/rerank", **RERANK | {"model": "vllm-head"}))
    worker(gw, "vllm-head").script = Script(fail=grpc.StatusCode.INVALID_ARGUMENT)
    assert "HTTP worker" in problem(gw.post("/v1/classify", model="vllm-head", input="a"))
    worker(gw, "reranker").script = Script(fail=grpc.StatusCode.INTERNAL, fail_detail="'float' object is not iterable")
    assert "HTTP worker" in problem(gw.post("/v1/rerank", **RERANK))
    assert grown("smg_worker_calls_total") and not grown("smg_worker_faults_total")


@pytest.mark.parametrize("vector", [[], [1, math.nan], [math.inf]])
def test_a_broken_vector_is_a_502(gw, vector):
    gw.engine.vector = lambda _: vector
    assert "answer" in problem(embed(gw, "a"), 502)


def test_an_embedding_cannot_pass_for_logits(gw):
    worker(gw, "classifier").vector = lambda _: [0.1] * 384
    assert "classifier head" in problem(gw.post("/v1/classify", model="classifier", input="a"), 502)


def test_an_input_that_fails_is_retried_on_another_worker(gw):
    broken, sound = gw.engines[-2:]
    broken.script, grown = Script(fail=grpc.StatusCode.INTERNAL), growth(gw)
    assert [vector[1] for vector in vectors(embed(gw, [[CLS, i] for i in range(6)], "twice"))] == list(range(6))
    assert len(sound.requests) == 6 and grown("smg_worker_faults_total", worker=broken.url) == len(broken.requests) > 0
    sound.script = broken.script
    assert "scripted failure" in problem(embed(gw, "a", "twice"), 502) and eventually(gw.is_idle)
