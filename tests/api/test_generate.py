"""SGLang's /generate."""

from tests.support.engines import Vllm
from tests.support.gateway import END, events, gateway


def test_a_whole_reply_has_sglangs_shape(each):
    each.say("a b", END, cached=1)
    reply = each.post("/generate", input_ids=[10, 11], rid="mine").json()
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply == {
        "text": "a b",
        "output_ids": each.ids("a b", END),
        "meta_info": {
            "id": "mine",
            "finish_reason": {"type": "stop", "matched": 2},
            "prompt_tokens": 2,
            "completion_tokens": 3,
            "cached_tokens": 1,
        },
    }


def test_a_stream_is_cumulative(gw):
    gw.say('a "b" c')
    parts = events(gw.post("/generate", text="Hi", stream=True, sampling_params={"max_new_tokens": 3}))
    assert [part["text"] for part in parts] == ["a", 'a "', 'a "b', 'a "b']
    assert [part["meta_info"]["finish_reason"] for part in parts] == [None] * 3 + [{"type": "length", "length": 3}]


def test_a_stream_is_incremental_on_request():
    with gateway([Vllm()], "--incremental-streaming-output") as gw:
        gw.say("a b c", END)
        parts = events(gw.post("/generate", text="Hi", stream=True))
        assert [part["text"] for part in parts] == ["a", " b", " c", "", ""]
        assert [token for part in parts for token in part["output_ids"]] == gw.engine.script.tokens


def test_a_batch_is_a_list_and_its_events_have_indexes(gw):
    gw.say(answer=lambda ids: [*ids, 2])
    assert [item["text"] for item in gw.post("/generate", text=["one", "two"]).json()] == ["one", "two"]
    parts = events(gw.post("/generate", text=["one", "two"], stream=True))
    assert {part["index"]: part["text"] for part in parts} == {0: "one", 1: "two"}


def test_logprobs_are_triples(each):
    each.say("a", logprobs=[-0.5, -1.0])
    options = {"top_logprobs_num": 1, "logprob_start_len": 1, "return_text_in_logprobs": True}
    meta = each.post("/generate", text="x y", return_logprob=True, **options).json()["meta_info"]
    assert meta["input_token_logprobs"] == [[-1, *each.ids(" y"), " y"]]
    assert meta["output_token_logprobs"] == meta["output_top_logprobs"][0] == [[-0.5, *each.ids("a"), "a"]]
