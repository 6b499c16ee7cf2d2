"""/v1/messages, with every reply checked against the `anthropic` package's models."""

import base64

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import CITY, call, prompt, received, say_and_break
from tests.support.engines import CONTEXT
from tests.support.gateway import END, HELLO, both_modes, events
from tests.support.pictures import noise, saved

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "description": "Looks it up.", "input_schema": CITY}]
EVENT = TypeAdapter(RawMessageStreamEvent)
DELTAS = {"text": {"text_delta"}, "thinking": {"thinking_delta", "signature_delta"}, "tool_use": {"input_json_delta"}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def result(content, **fields):
    return turn("user", {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **fields})


def body(**fields):
    return {"model": "qwen3", "messages": HELLO, "max_tokens": 200} | fields


def checked_events(response):
    """Each event fits its model, and each block is closed before the next opens."""
    raw = events(response)
    assert [line[7:] for line in response.text.split("\n") if line.startswith("event: ")] == [e["type"] for e in raw]
    start, *blocks, delta, stop = parsed = [EVENT.validate_python(event, strict=True) for event in raw]
    assert (start.type, delta.type, stop.type) == ("message_start", "message_delta", "message_stop")
    kind, index = None, 0
    for event in blocks:
        assert event.index == index and (kind is None) == (event.type == "content_block_start")
        if event.type == "content_block_start":
            kind = event.content_block.type
        elif event.type == "content_block_delta":
            assert event.delta.type in DELTAS[kind]
        else:
            kind, index = None, index + 1
    assert kind is None
    return parsed


def ask(gw, stream=False, **fields) -> Message:
    if not stream:
        response = gw.post(PATH, **body(**fields))
        assert response.status_code == 200, response.text
        return Message.model_validate(response.json(), strict=True)
    checked_events(gw.post(PATH, stream=True, **body(**fields)))
    client = anthropic.Anthropic(base_url=gw.url, api_key="unused", max_retries=0)
    with client, client.messages.stream(**body(**fields)) as live:
        return live.get_final_message()


def rendered(gw, **fields):
    gw.say("ok", END)
    ask(gw, **fields)
    return prompt(gw)


@both_modes
def test_blocks_come_in_the_order_written(agents, stream):
    agents.say(f"<think>hm</think>Looking.\n{call('Oslo')}\n{call('東京')}\n", END)
    reply = ask(agents, stream, tools=TOOLS)
    thinking, said, first, second = reply.content
    assert (thinking.thinking, said.text, reply.stop_reason) == ("hm", "Looking.", "tool_use")
    assert (first.input, second.input) == ({"city": "Oslo"}, {"city": "東京"})
    assert thinking.signature and first.id != second.id
    assert reply.usage.output_tokens_details.thinking_tokens == len(agents.ids("<think>hm</think>"))


@both_modes
def test_text_after_a_call_has_a_block_of_its_own(agents, stream):
    agents.say(f"{call('Oslo')}And{call('Rome')}", END)
    assert [block.type for block in ask(agents, stream, tools=TOOLS).content] == ["tool_use", "text", "tool_use"]


@both_modes
@pytest.mark.parametrize(
    ("pieces", "fields", "expected"),
    [
        (["hi", END], {}, ("hi", "end_turn", None)),
        ([END], {}, ("", "end_turn", None)),
        (["hi", "E", "ND", "x"], {"stop_sequences": ["END"]}, ("hi", "stop_sequence", "END")),
        (["hi", " there"], {"max_tokens": 1}, ("hi", "max_tokens", None)),
    ],
)
def test_stop_reasons(agents, stream, pieces, fields, expected):
    agents.say(*pieces)
    reply = ask(agents, stream, **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == expected


def test_a_full_context_is_told_from_the_callers_limit(agents):
    agents.say(" a" * 100)
    reply = ask(agents, messages=[turn("user", text(" a" * (CONTEXT - 50)))])
    assert reply.stop_reason == "model_context_window_exceeded"


def test_arguments_that_are_no_object_are_kept(agents):
    agents.say('<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>', END)
    assert ask(agents, tools=TOOLS).content[0].input == {"INVALID_JSON": '{"city": Oslo}'}


@pytest.mark.parametrize("cached", [0, 64])
def test_usage_sets_cache_reads_apart(agents, cached):
    fields = body(system="Be brief. " * 30, tools=TOOLS)
    total = agents.post(f"{PATH}/count_tokens", **fields).json()["input_tokens"]
    agents.say("hi", END, cached=cached)
    start, *_, delta, _ = checked_events(agents.post(PATH, stream=True, **fields))
    assert total == len(received(agents).tokenized.input_ids)
    for usage in start.message.usage, delta.usage, ask(agents, **fields).usage:
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (total - cached, cached)
    assert delta.usage.output_tokens == 2


@both_modes
def test_a_prefill_is_continued(agents, stream):
    agents.say(" sunny", END)
    messages = [*HELLO, turn("assistant", text("It is"))]
    assert [block.text for block in ask(agents, stream, messages=messages).content] == [" sunny"]
    assert rendered(agents, messages=messages).endswith("It is")


def test_thinking_is_switched_and_effort_fits_the_template(agents):
    assert rendered(agents, thinking={"type": "disabled"}).endswith("</think>\n\n")
    assert rendered(agents, thinking={"type": "enabled", "budget_tokens": 1024}).endswith("assistant\n")
    assert "Reasoning: low" in rendered(agents, model="gpt-oss", output_config={"effort": "low"})
    high, xhigh, low = (
        rendered(agents, model="qwen3.8", thinking={"type": "adaptive"}, output_config={"effort": effort})
        for effort in ("high", "xhigh", "low")  # this template refuses the first
    )
    assert high == xhigh != low


def test_a_tool_turn_renders_as_the_chat_api_does(agents):
    thought = {"type": "thinking", "thinking": "hm", "signature": "x"}
    ours = rendered(agents, tools=TOOLS, messages=[*HELLO, turn("assistant", thought, text("So."), USE), result("Sun")])
    made = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": "So.", "reasoning_content": "hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Sun"},
    ]
    function = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
    agents.say(END)
    agents.chat(model="qwen3", messages=messages, tools=[{"type": "function", "function": function}])
    assert ours == prompt(agents) and "<think>\nhm\n</think>" in ours


def test_a_failed_tool_is_said_to_have_failed(agents):
    messages = [*HELLO, turn("assistant", USE), result("No such city", is_error=True)]
    assert "<tool_response>\nThe tool call failed:\nNo such city\n" in rendered(agents, messages=messages)


def test_a_result_may_hold_text_an_image_and_a_reference(agents):
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(saved(noise(64, 64), "PNG")).decode(),
    }
    content = [text("A map"), {"type": "image", "source": source}, {"type": "tool_reference", "tool_name": "zoom"}]
    seen = rendered(agents, model="qwen3.8", messages=[*HELLO, turn("assistant", USE), result(content)])
    assert "A map" in seen and "Tool available: zoom" in seen and seen.count("<|vision_start|>") == 1
    assert received(agents).HasField("mm_inputs")


def test_documents_and_search_results_are_text(agents):
    blocks = [
        {"type": "document", "title": "A", "context": "B", "source": {"type": "text", "data": "C"}},
        {"type": "document", "source": {"type": "content", "content": [text("D")]}},
        {"type": "search_result", "title": "E", "source": "F", "content": [text("G")]},
    ]
    seen = rendered(agents, messages=[turn("user", *blocks), {"role": "user", "content": "H"}])
    assert seen.startswith("<|im_start|>user\nA\nB\nC\nD\nE\nF\nG\nH<|im_end|>")


@pytest.mark.parametrize("model", ["qwen3", "qwen3.8", "gpt-oss"])
def test_claude_codes_prompt_stays_a_prefix(agents, model):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def claude_code(nonce, messages):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"), text("You code.", **cached)]
        extras = {"metadata": {"user_id": nonce}, "context_management": {"edits": []}, "thinking": {"type": "adaptive"}}
        return rendered(agents, model=model, system=system, messages=messages, tools=[TOOLS[0] | cached], **extras)

    def step(number, **marks):
        thought = {"type": "thinking", "thinking": f"thought {number}", "signature": "x"}
        reminder = {"role": "system", "content": f"reminder {number}"}
        return [turn("assistant", thought, text("So."), USE), result([text(f"result {number}", **marks)]), reminder]

    opening = {"role": "user", "content": "Fix it."}
    first = claude_code("aaaaa", [turn("user", text("Fix it.", **cached))])
    second = claude_code("bbbbb", [opening, *step(1, **cached)])
    third = claude_code("ccccc", [opening, *step(1), *step(2, **cached)])
    assert second.startswith(first) and "billing" not in third
    if model != "gpt-oss":  # whose template shows reasoning only for the latest call
        assert third.startswith(second)
    places = [third.index(words) for words in ("You code.", "result 1", "reminder 1", "result 2", "reminder 2")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("choice", "is_forced", "uses"),
    [
        ({"type": "auto"}, False, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, False, 1),
        ({"type": "any"}, True, 2),
        ({"type": "tool", "name": "weather"}, True, 1),
        ({"type": "none"}, False, 0),
    ],
)
def test_tool_choice(agents, choice, is_forced, uses):
    agents.say(call("Oslo"), "\n", call("Rome"), END)
    reply = ask(agents, tools=TOOLS, tool_choice=choice)
    assert sum(block.type == "tool_use" for block in reply.content) == uses
    assert bool(received(agents).sampling_params.structural_tag) == is_forced


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "claude"}, 404, "not_found_error", "`model`"),
        ({"messages": [turn("user", text(" a" * CONTEXT))]}, 400, "invalid_request_error", "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "invalid_request_error", "`tools[0].type`"),
        ({"messages": [result("a", tool_use_id=None)]}, 400, "invalid_request_error", "content[0].tool_use_id`"),
        (
            {"messages": [turn("user", {"type": "document", "source": {"type": "url"}})]},
            400,
            "invalid_request_error",
            "PDF",
        ),
    ],
)
def test_errors_have_anthropics_shape(agents, fields, status, kind, words):
    response = agents.post(PATH, stream=True, **body(**fields))
    error = ErrorResponse.model_validate(response.json(), strict=True).error
    assert (response.status_code, error.type) == (status, kind) and words in error.message


def test_a_failure_in_mid_stream_is_an_error_event(agents):
    say_and_break(agents, "Some words")
    client = anthropic.Anthropic(base_url=agents.url, api_key="unused", max_retries=0)
    with client, client.messages.stream(**body()) as live, pytest.raises(anthropic.APIError, match="scripted failure"):
        live.until_done()
