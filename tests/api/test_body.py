import json
import random

import pytest
from msgspec import Struct

from smg._core import count_items, nests_deeper
from smg.api.body import MAX_DEPTH, MAX_ITEMS, Body
from smg.api.options import MAX_CONSTRAINT, MAX_MESSAGES, MAX_PROMPTS, MAX_TOOLS
from smg.errors import GatewayError
from tests.reference.nesting import depth_of, items_in
from tests.support.engines import Vllm
from tests.support.gateway import END, HELLO, gateway
from tests.support.output import tool

# As gpt-oss and Gemma do, it walks each schema with a macro that calls itself.
RECURSIVE_TEMPLATE = """
{%- macro walk(schema) %}{% for key, value in schema | dictsort %}{% if value is mapping %}{{ walk(value) }}{% endif %}
{%- endfor %}{% endmacro %}{% for tool in tools or [] %}{{ walk(tool) }}{{ tool | tojson }}{% endfor %}
{{ messages | tojson }}"""


def nested(depth):
    return json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))


def random_value(rng, depth):
    text = "".join(rng.choices('[]{}",\\a', k=rng.randrange(6)))
    children = [random_value(rng, depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
    return rng.choice([text, children, children, {text + str(place): child for place, child in enumerate(children)}])


def test_the_core_finds_the_depth_and_the_items_that_parsing_does():
    rng = random.Random(0)
    for _ in range(2000):
        value = [random_value(rng, 8)]
        text, depth = json.dumps(value).encode(), depth_of(value)
        assert nests_deeper(text, depth - 1) and not nests_deeper(text, depth), text
        assert count_items(text) == items_in(value), text


class Counts(Struct):
    count: int | None = None
    ids: list[int | list[int]] = []
    share: float = 0
    schema: dict | None = None


def test_values_are_counted_before_they_are_built():
    with pytest.raises(GatewayError, match=f"more values than the limit of {MAX_ITEMS}"):
        Body(Counts).parse(b'{"ids": [' + b"1," * MAX_ITEMS + b"1]}")
    assert Body(Counts).parse(b'{"count": 1, "text": "' + b"1," * MAX_ITEMS + b'"}').count == 1


def test_a_whole_number_may_have_a_point():
    parsed = Body(Counts).parse(b'{"count": 1e2, "ids": [5.0, [6.0]], "schema": {"minimum": 1.0}}')
    assert repr(parsed) == repr(Counts(100, [5, [6]], 0, {"minimum": 1.0}))


@pytest.mark.parametrize(
    ("rest", "field"),
    [('"count": 1.5', "count"), ('"count": 1e30', "count"), ('"share": "nan"', "share"), ('"share": 1e999', "share")],
)
def test_that_lets_nothing_else_through(rest, field):
    with pytest.raises(GatewayError, match=f"`{field}`"):
        Body(Counts).parse(f'{{"ids": [5.0], {rest}}}'.encode())


def test_what_is_within_the_limit_on_nesting_is_served_and_what_is_past_it_is_named():
    def chat(depth, arguments="{}"):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": nested(depth - 4)}}]
        return gw.post("/v1/chat/completions", messages=[*HELLO, call, *HELLO], tools=tools, tool_choice="required")

    with gateway([Vllm()], "--chat-template", RECURSIVE_TEMPLATE) as gw:
        gw.say("Hi", END)
        assert chat(MAX_DEPTH, json.dumps(nested(MAX_DEPTH))).status_code == 200
        assert chat(5, '{"a":' + "[" * 990 + "]" * 990 + "}").status_code == 200
        assert f"limit of {MAX_DEPTH}" in chat(MAX_DEPTH + 1).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "field", "limit"),
    [
        ("/v1/chat/completions", {"messages": HELLO * (MAX_MESSAGES + 1)}, "messages", MAX_MESSAGES),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [tool("f")] * (MAX_TOOLS + 1)}, "tools", MAX_TOOLS),
        ("/v1/chat/completions", {"messages": HELLO, "n": 129}, "n", 128),
        ("/v1/completions", {"prompt": "a", "stop": ["a"] * 257}, "stop", 256),
        ("/v1/completions", {"prompt": "a", "stop": "a" * 1025}, "stop", 1024),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": [1] * 257}, "stop_token_ids", 256),
        ("/v1/completions", {"prompt": "a", "guided_json": json.dumps(nested(129))}, "guided_json", 128),
        ("/v1/completions", {"prompt": ["a"] * (MAX_PROMPTS + 1)}, "prompt", MAX_PROMPTS),
        ("/generate", {"text": ["a"] * 33, "sampling_params": {"n": 128}}, "n", 4096),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "stop_sequences": ["a"] * 257}, "stop_sequences", 256),
        ("/v1/completions", {"prompt": "a", "regex": "a" * (MAX_CONSTRAINT + 1)}, "regex", MAX_CONSTRAINT),
        ("/v1/completions", {"prompt": "a", "prompt_cache_key": "a" * 4097}, "prompt_cache_key", 4096),
        ("/v1/responses", {"input": "a", "prompt_cache_key": "a" * 4097}, "prompt_cache_key", 4096),
        ("/generate", {"text": "a", "rid": "a" * 4097}, "rid", 4096),
        ("/v1/detokenize", {"tokens": [[1]] * (MAX_PROMPTS + 1)}, "tokens", MAX_PROMPTS),
    ],
    ids=range(15),
)
def test_a_refusal_names_the_field_and_its_limit(gw, path, body, field, limit):
    gw.say(END)
    response = gw.post(path, **body)
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and f"`{field}`" in message and str(limit) in message
    assert not gw.engine.requests
