"""Stops belong to the gateway, on every engine and API."""

import socket

import anthropic
import pytest

from tests.support.gateway import END, HELLO, both_modes, events, eventually

ENDLESS = " and" * 4000


@both_modes
@pytest.mark.parametrize("per_chunk", [1, 3, 100])
def test_a_stop_is_cut_reported_and_counted(each, stream, per_chunk):
    each.say("go ", "E", "N", "D!", " more", END, per_chunk=per_chunk)
    reply = each.chat(stream, stop=["never", "END"])
    assert (reply.text, reply.finish, reply.matched) == ("go ", "stop", "END")
    assert reply.usage["completion_tokens"] == len(each.ids("go ", "E", "N", "D"))


@both_modes
def test_text_held_for_a_stop_that_never_came_is_delivered(each, stream):
    each.say("go ", "E", "N", "X")
    reply = each.chat(stream, stop="END", max_tokens=len(each.ids("go ", "E", "N")))
    assert (reply.text, reply.finish) == ("go EN", "length")


@both_modes
@pytest.mark.parametrize("n", [1, 2])
def test_a_stop_ends_the_work_on_the_engine(each, stream, n):
    each.say("go ", "E", "N", "D", ENDLESS, delay=0.01)
    replies = each.choices("/v1/completions", stream, prompt="Hi", stop="END", n=n, max_tokens=4000)
    assert [(reply.text, reply.matched) for reply in replies] == [("go ", "END")] * n
    assert eventually(each.is_idle) and each.engine.sent < 500
    if each.engine.service.name != "VllmEngine":  # there, cancelling the call is enough
        assert sorted(each.engine.aborted) == sorted(request.request_id for request in each.engine.requests)


def test_a_reply_that_ends_by_itself_is_not_aborted(each):
    each.say("ok", END)
    assert each.chat().matched is None
    assert eventually(each.is_idle) and not each.engine.aborted


@both_modes
def test_generate_reports_the_stop(each, stream):
    each.say("go ", "E", "N", "D", " more", END)
    response = each.post("/generate", text="Hi", stream=stream, sampling_params={"stop": ["END"]})
    last = events(response)[-1] if stream else response.json()
    assert (last["text"], last["meta_info"]["finish_reason"]) == ("go ", {"type": "stop", "matched": "END"})


@both_modes
def test_the_anthropic_client_sees_the_stop_sequence(each, stream):
    each.say("hi", "E", "N", "D", " more", END)
    messages = anthropic.Anthropic(base_url=each.url, api_key="unused", max_retries=0).messages
    ask = {"model": each.engine.name, "messages": HELLO, "max_tokens": 20, "stop_sequences": ["END"]}
    if stream:
        with messages.stream(**ask) as live:
            reply = live.get_final_message()
    else:
        reply = messages.create(**ask)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("hi", "stop_sequence", "END")


def test_stop_token_ids_hold_under_ignore_eos(each):
    """SGLang drops them when told to ignore EOS."""
    each.say("a", END, "b", ".", ENDLESS, delay=0.001)
    reply = each.chat(ignore_eos=True, stop_token_ids=each.ids("."))
    assert (reply.text, reply.finish, reply.matched) == ("ab", "stop", None)
    assert eventually(each.is_idle)


@pytest.mark.parametrize("stop", ["<|im_start|>", END])
def test_a_special_token_can_be_a_stop_string(gw, stop):
    gw.say("a", stop, "b", END)
    reply = gw.chat(stop=stop)
    assert (reply.text, reply.matched) == ("a", stop)


def test_the_stop_can_be_kept(gw):
    gw.say("go ", "E", "N", "D!", END)
    assert gw.chat(stop="END", include_stop_str_in_output=True).text == "go END"


def test_stops_wait_for_the_minimum_length(gw):
    gw.say("a", ".", "b", ".", "c", END)
    assert gw.chat(stop=".", min_tokens=3).text == "a.b"


@both_modes
@pytest.mark.parametrize("delay", [0.01, 2], ids=["in_mid_reply", "before_the_first_token"])
def test_a_client_that_leaves_ends_the_work(each, stream, delay):
    each.say(ENDLESS, delay=delay)
    body = b'{"prompt": "Hi", "max_tokens": 4000, "n": 2, "stream": %s}' % (b"true" if stream else b"false")
    with socket.create_connection((each.http.base_url.host, each.http.base_url.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        assert eventually(lambda: each.engine.running == 2 and (delay > 1 or each.engine.sent))
    assert eventually(each.is_idle)
