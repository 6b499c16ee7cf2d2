"""protos/runtime.proto against SGLang's own server: each field that we write is read, and the reverse."""

import json

import grpc
import pytest

from tests.real_engines.runtime_server import FakeHandle, sglang_server
from tests.support.runtime_client import Client, meta_info

TRACE = {"traceparent": "00-1-2-01"}
SAMPLING = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "min_p": 0.125, "max_new_tokens": 8, "min_new_tokens": 2}
SAMPLING |= {"frequency_penalty": 1.5, "presence_penalty": -1.5, "repetition_penalty": 1.25, "n": 1}
SAMPLING |= {"stop": ["x"], "stop_token_ids": [4], "ignore_eos": True}
COMMON = {"stream": True, "return_logprob": True, "top_logprobs_num": 5, "logprob_start_len": 6, "rid": "r"}
COMMON |= {"lora_path": "lora", "routing_key": "key", "routed_dp_rank": 7, "session_id": "s", "priority": 9}
COMMON |= {"require_reasoning": True, "max_thinking_tokens": 11}
BOOTSTRAP = {"bootstrap_host": "prefill", "bootstrap_port": 12, "bootstrap_room": 2**40}
HINTS = {
    "protocol_version": "1",
    "message_id": "m",
    "actions": [{"action_id": "a", "action_type": "t", "action_version": "2", "payload": {"k": "v"}}],
}
MEDIA = {"image_data": ["i"], "video_data": ["v"], "audio_data": ["a"]}


@pytest.fixture(scope="module")
def served():
    with sglang_server(handle := FakeHandle()) as port, grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        grpc.channel_ready_future(channel).result(30)
        yield handle, Client(channel)


def assert_read(handle, expected):
    assert {name: handle.requests[-1].get(name) for name in expected} == expected, handle.requests[-1]


@pytest.mark.parametrize(
    ("rpc", "own"),
    [("TextGenerate", {"text": "Hi", "return_text_in_logprobs": True}), ("Generate", {"input_ids": [1, 2], **MEDIA})],
)
def test_generate(served, rpc, own):
    handle, client = served
    meta = {"id": "r", "finish_reason": {"type": "stop", "matched": 2}}
    handle.chunks = [{"text": text, "output_ids": ids, "meta_info": meta} for text, ids in [("a", [5]), ("ab", [5, 6])]]
    nested = {"sampling_params": SAMPLING | {"seed": 2**40}, "disaggregated_params": BOOTSTRAP, "kv_hints": HINTS}
    with_text = {"return_text": True} if rpc == "Generate" else {}
    responses = list(getattr(client, rpc)(**own, **COMMON, **nested, **with_text, trace_headers=TRACE))
    renamed = {"sampling_params": SAMPLING | {"sampling_seed": 2**40}, "external_trace_header": TRACE}
    assert_read(handle, own | COMMON | BOOTSTRAP | renamed | {"kv_hints": HINTS})
    assert [(each.text, each.finished, meta_info(each)) for each in responses] == [
        ("a", False, meta),
        ("ab", True, meta),
    ]
    assert rpc == "TextGenerate" or responses[-1].output_ids == [5, 6]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        *(({kind: "{}"}, {kind: "{}"}) for kind in ("json_schema", "regex")),
        *(({"guided_decoding": {k: "{}"}}, {k: "{}"}) for k in ("json_schema", "regex", "ebnf", "structural_tag")),
        ({"guided_decoding": {"choice": {"values": ["a", "b"]}}}, {"regex": "(?:a|b)"}),
    ],
)
def test_constraints(served, sent, read):
    handle, client = served
    handle.chunks = [{"text": "", "meta_info": {}}]
    list(client.TextGenerate(text="Hi", sampling_params=sent))
    assert_read(handle, {"sampling_params": read})


@pytest.mark.parametrize(
    ("rpc", "own"),
    [
        *((rpc, {"text": "Hi"}) for rpc in ("TextEmbed", "Classify")),
        *((rpc, {"input_ids": [1, 2]}) for rpc in ("Embed", "Classify")),
    ],
)
def test_pooling(served, rpc, own):
    handle, client = served
    handle.chunks = [{"embedding": [1.0, -2.0], "meta_info": {"prompt_tokens": 2}}]
    response = getattr(client, rpc)(**own, rid="r", routing_key="key", trace_headers=TRACE)
    assert_read(handle, own | {"rid": "r", "routing_key": "key", "external_trace_header": TRACE})
    assert (response.embedding, meta_info(response)) == ([1, -2], {"prompt_tokens": 2})


@pytest.mark.parametrize("rpc", ["ChatComplete", "Complete"])
def test_openai_streams(served, rpc):
    handle, client = served
    handle.chunks, handle.status_code = [b"1", b"2"], 201
    chunks = list(getattr(client, rpc)({"a": 1}, trace_headers=TRACE))
    assert_read(handle, {"json_body": b'{"a": 1}', "trace_headers": TRACE})
    assert [(c.json_chunk, c.finished, c.status_code) for c in chunks] == [(b"1", False, 0), (b"2", True, 201)]


@pytest.mark.parametrize("rpc", ["OpenAIEmbed", "OpenAIClassify", "Rerank"])
def test_openai_calls(served, rpc):
    handle, client = served
    handle.chunks, handle.status_code = [b"{}"], 400
    response = getattr(client, rpc)({"rpc": rpc})
    assert (json.loads(handle.requests[-1]["json_body"]), response.json_body) == ({"rpc": rpc}, b"{}")
    assert response.status_code == 400


def test_the_rest(served):
    handle, client = served
    counted = client.Tokenize(text="ab")
    assert (counted.tokens, counted.count, counted.max_model_len, counted.input_text) == ([1, 97, 98], 3, 8192, "ab")
    assert client.Tokenize(text="ab", add_special_tokens=False).tokens == [97, 98]
    assert client.Detokenize(tokens=[97, 98]).text == "ab"
    assert client.HealthCheck().healthy
    assert (client.GetModelInfo().model_path, client.GetModelInfo().json_info) == ("fake", handle.get_model_info())
    assert client.GetServerInfo().json_info == handle.get_server_info()
    [card] = client.ListModels().models
    assert (card.id, card.root, card.parent, card.max_model_len) == ("fake", "root", "parent", 8192)
    assert client.Abort(rid="r").success and client.Abort(abort_all=True).success
    assert handle.aborted[-2:] == [("r", False), ("", True)]
