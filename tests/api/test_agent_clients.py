"""The official clients each complete a two-turn tool loop: on scripted engines, and then on real weights."""

import asyncio
import json
import os

import agents as sdk
import anthropic
import openai
import pydantic
import pytest

from tests.support.agents import CITY, WEATHER, call, follow
from tests.support.engines import Script
from tests.support.gateway import END, both_modes, gateway
from tests.support.models import CHAT_MODEL

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
ANSWER = '{"sky": "clear"}'
KEYS = {"api_key": "unused", "max_retries": 0}
sdk.set_tracing_disabled(True)


class Forecast(pydantic.BaseModel):
    sky: str


def weather(city: str) -> str:
    """Looks it up."""
    return f"Clear over {city}"


@pytest.fixture
def url(agents):
    """Its model answers only once its own turn and the tool's result have come back."""
    turn = f"<think>\nhm\n</think>\n\n{call('Oslo')}"

    def answer(ids):
        seen = agents.engine.tokenizer.decode(ids, skip_special_tokens=False)
        return agents.ids(ANSWER if turn in seen and weather("Oslo") in seen else turn, END)

    follow(agents, Script(answer=answer))
    yield agents.url
    assert sum(len(engine.requests) for engine in agents.engines) == 2


@both_modes
def test_openai_chat(url, stream):
    def ask(messages):
        fields = {"model": "qwen3", "messages": messages, "tools": [{"type": "function", "function": WEATHER}]}
        if not stream:
            return client.chat.completions.create(**fields).choices[0].message
        with client.chat.completions.stream(**fields) as live:
            return live.get_final_completion().choices[0].message

    with openai.OpenAI(base_url=f"{url}/v1", **KEYS) as client:
        message = ask([QUESTION])
        (made,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": made.id, "content": weather(**json.loads(made.function.arguments))}
        assert ask([QUESTION, message, result]).content == ANSWER


@both_modes
def test_openai_responses(url, stream):
    def ask(items):
        fields = {"model": "qwen3", "input": items, "tools": [{"type": "function", **WEATHER}]}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as live:
            return live.get_final_response()

    with openai.OpenAI(base_url=f"{url}/v1", **KEYS) as client:
        reasoning, made = ask([QUESTION]).output
        result = {
            "type": "function_call_output",
            "call_id": made.call_id,
            "output": weather(**json.loads(made.arguments)),
        }
        assert ask([QUESTION, reasoning, made, result]).output_text == ANSWER


@both_modes
def test_anthropic(url, stream):
    def ask(messages):
        tools = [{"name": "weather", "input_schema": CITY}]
        fields = {"model": "qwen3", "messages": messages, "tools": tools, "max_tokens": 99}
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as live:
            return live.get_final_message()

    with anthropic.Anthropic(base_url=url, **KEYS) as client:
        _, use = blocks = ask([QUESTION]).content
        result = {"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)}
        reply = ask([QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}])
        assert (reply.content[0].text, reply.stop_reason) == (ANSWER, "end_turn")


@both_modes
@pytest.mark.parametrize("output_type", [None, Forecast])
def test_openai_agents(url, stream, output_type):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", **KEYS) as client:
            model, tools = sdk.OpenAIResponsesModel("qwen3", client), [sdk.function_tool(weather)]
            agent = sdk.Agent("forecaster", instructions="Be brief.", model=model, tools=tools, output_type=output_type)
            if not stream:
                return await sdk.Runner.run(agent, [QUESTION], max_turns=2)
            result = sdk.Runner.run_streamed(agent, [QUESTION], max_turns=2)
            assert "tool_output" in [getattr(event, "name", None) async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == (Forecast(sky="clear") if output_type else ANSWER)


def test_real_weights_keep_to_a_schema_and_make_a_forced_call():
    cities = {"type": "string", "enum": ["Oslo", "Rome"]}
    schema = CITY | {"properties": {"city": cities}, "additionalProperties": False}
    ask = {"model": CHAT_MODEL, "input": [QUESTION], "temperature": 0, "max_output_tokens": 60}
    tool = {"type": "function", "name": "weather", "parameters": schema}
    with (
        gateway([], "--model", CHAT_MODEL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as gw,
        openai.OpenAI(base_url=f"{gw.url}/v1", **KEYS) as client,
    ):
        shaped = client.responses.create(**ask, text={"format": {"type": "json_schema", "name": "c", "schema": schema}})
        forced = client.responses.create(**ask, tools=[tool], tool_choice={"type": "function", "name": "weather"})
    (made,) = forced.output
    assert (shaped.status, forced.status, made.name) == ("completed", "completed", "weather")
    for written in shaped.output_text, made.arguments:
        assert json.loads(written) in ({"city": "Oslo"}, {"city": "Rome"})
