"""Chat and text completions, through the official client where it can see the difference."""

import json
import math

import grpc
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.gateway import END, HELLO, both_modes, events
from tests.support.models import CHAT_MODEL

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def client(gw):
    return openai.OpenAI(base_url=f"{gw.url}/v1", api_key="unused", max_retries=0)


def prompt(gw):
    return gw.engine.tokenizer.decode(list(gw.engine.requests[-1].tokenized.input_ids), skip_special_tokens=False)


@both_modes
def test_the_client_gets_text_and_exact_usage(each, stream):
    each.say("Café 東京 🙂", END, cached=3)
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client(each).chat.completions.create(model=CHAT_MODEL, messages=HELLO, **options)
    parts = list(reply) if stream else [reply]
    assert "".join((c.delta if stream else c.message).content or "" for p in parts for c in p.choices) == "Café 東京 🙂"
    usage, count = parts[-1].usage, each.post("/v1/tokenize", messages=HELLO).json()["count"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (count, len(each.engine.script.tokens))
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (count + usage.completion_tokens, 3)


@both_modes
def test_replies_fit_the_clients_schema(gw, stream):
    gw.say("one two", END, logprobs=[-0.5, -1.5])
    response = gw.post(CHAT, messages=HELLO, stream=stream, n=2, logprobs=True, top_logprobs=2)
    parts = events(response) if stream else [response.json()]
    parsed = [(ChatCompletionChunk if stream else ChatCompletion).model_validate(part, strict=True) for part in parts]
    assert {(part.id, part.model) for part in parsed} == {(parsed[0].id, CHAT_MODEL)}
    assert sorted(choice.index for part in parsed for choice in part.choices if choice.finish_reason) == [0, 1]
    assert response.text.endswith("data: [DONE]\n\n") == stream


@both_modes
def test_chat_logprobs_are_ranked_and_finite(each, stream):
    each.say("one", " two", END, logprobs=[-2.0, -0.25, -math.inf])
    response = each.post(CHAT, messages=HELLO, stream=stream, logprobs=True, top_logprobs=3)
    json.loads(
        f"[{','.join(map(json.dumps, events(response)))}]" if stream else response.text, parse_constant=pytest.fail
    )
    choices = [choice for part in (events(response) if stream else [response.json()]) for choice in part["choices"]]
    tokens = [token for choice in choices if choice["logprobs"] for token in choice["logprobs"]["content"]]
    assert [(t["token"], t["logprob"], bytes(t["bytes"])) for t in tokens[:2]] == [
        ("one", -2, b"one"),
        (" two", -2, b" two"),
    ]
    assert [[top["logprob"] for top in token["top_logprobs"]] for token in tokens] == [[-0.25, -2.0, -9999.0]] * 3


@both_modes
def test_echo_with_logprobs_covers_the_prompt(each, stream):
    each.say(" three", logprobs=[-0.5])
    reply = client(each).completions.create(
        model=CHAT_MODEL, prompt="one two", echo=True, logprobs=1, max_tokens=1, stream=stream
    )
    choices = [part.choices[0] for part in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == "one two three"
    logprobs = choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["one", " two", " three"], [0, 3, 7])
    assert logprobs.token_logprobs == [None, -1, -0.5]
    assert logprobs.top_logprobs == [None, {" two": -1}, {" three": -0.5}]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_of_one_token_has_no_logprob_to_wait_for(each, max_tokens):
    each.say(" two", logprobs=[-0.5])
    reply = each.post(COMPLETE, prompt="one", echo=True, logprobs=1, max_tokens=max_tokens).json()
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -0.5][: 1 + max_tokens]


def test_a_prompt_can_be_scored_without_generating(each):
    each.say(" three")
    reply = each.post(COMPLETE, prompt=each.ids("one two"), echo=True, logprobs=0, max_tokens=0).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("one two", 0)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -1]


@both_modes
@pytest.mark.parametrize("as_ids", [False, True], ids=["texts", "ids"])
def test_each_prompt_of_a_list_gets_its_own_choices(gw, stream, as_ids):
    gw.say(answer=lambda ids: [*ids, 2])
    texts = ["one", "two words", "three more words"]
    replies = gw.choices(COMPLETE, stream, prompt=[gw.ids(text) for text in texts] if as_ids else texts, n=2)
    assert [reply.text for reply in replies] == [text for text in texts for _ in range(2)]
    assert replies[0].usage["prompt_tokens"] == len(gw.ids(*texts))


@both_modes
@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": HELLO}), (COMPLETE, {"prompt": "Hi"})])
def test_token_ids_are_returned_on_request(gw, stream, path, body):
    gw.say("🙂 ok", END)
    response = gw.post(path, stream=stream, return_token_ids=True, **body)
    parts = events(response) if stream else [response.json()]
    ids = [token for part in parts for choice in part["choices"] for token in choice.get("token_ids", ())]
    assert ids == gw.engine.script.tokens
    holder = parts[0] if path == CHAT else parts[0]["choices"][0]
    assert holder["prompt_token_ids"] == list(gw.engine.requests[0].tokenized.input_ids)


def test_the_final_message_can_be_continued(gw):
    gw.say(" blue", END)
    messages = [*HELLO, {"role": "assistant", "content": "The sky is"}]
    assert gw.chat(messages=messages, continue_final_message=True).text == " blue"
    assert prompt(gw).endswith("<|im_start|>assistant\nThe sky is")


def test_null_content_and_text_parts_render_as_strings(gw):
    gw.say(END)
    gw.chat(
        messages=[{"role": "assistant", "content": None}, {"role": "user", "content": [{"type": "text", "text": "42"}]}]
    )
    assert prompt(gw).endswith(f"assistant\n{END}\n<|im_start|>user\n42{END}\n<|im_start|>assistant\n")


def test_unknown_fields_and_nulls_are_accepted(gw):
    gw.say("ok", END)
    nulls = ["model", "stream", "temperature", "n", "stop", "seed", "tools", "tool_choice", "response_format", "audio"]
    response = gw.post(CHAT, messages=HELLO, user="u", made_up={"a": 1}, **dict.fromkeys(nulls))
    assert response.json()["choices"][0]["message"]["content"] == "ok"


def test_special_tokens_are_shown_on_request(gw):
    gw.say("a", "<|im_start|>", "b", END)
    assert (gw.chat().text, gw.chat(skip_special_tokens=False).text) == ("ab", "a<|im_start|>b")


def test_a_failure_in_mid_stream_is_an_error_that_the_client_raises(each):
    each.say("one two three", END, fail=grpc.StatusCode.INTERNAL, fail_after=2)
    stream, seen = client(each).chat.completions.create(model=CHAT_MODEL, messages=HELLO, stream=True), []
    with pytest.raises(openai.APIError, match="scripted failure"):
        seen.extend(chunk.choices[0] for chunk in stream)
    assert [(choice.delta.content, choice.finish_reason) for choice in seen] == [
        ("", None),
        ("one", None),
        (" two", None),
    ]


@both_modes
def test_a_failure_before_the_first_token_has_its_own_status(gw, stream):
    gw.say("x", fail=grpc.StatusCode.INVALID_ARGUMENT)
    response = gw.post(CHAT, messages=HELLO, stream=stream)
    assert response.status_code == 400 and "scripted failure" in response.json()["error"]["message"]


def test_the_model_is_listed(gw):
    assert [model.id for model in client(gw).models.list()] == [CHAT_MODEL]
    assert client(gw).models.retrieve(CHAT_MODEL).max_model_len == 8192


def test_a_text_completion_takes_max_completion_tokens(gw):
    gw.say(" a" * 30)
    assert gw.choices("/v1/completions", False, prompt="Hi", max_completion_tokens=20)[0].text == " a" * 20


def test_tokenizing_a_chat_gives_the_prompt_that_the_worker_gets(gw):
    gw.say(END)
    body = {"messages": [*HELLO, {"role": "assistant", "content": "It is"}], "continue_final_message": True}
    gw.chat(**body)
    assert gw.post("/v1/tokenize", **body).json()["tokens"] == list(gw.engine.requests[-1].tokenized.input_ids)
