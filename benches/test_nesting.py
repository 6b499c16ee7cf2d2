"""Checking how deep a 60 kB body nests, beside parsing it."""

import msgspec
import pytest

from smg._core import nests_deeper
from smg.api.body import MAX_DEPTH
from tests.support.output import tool
from tests.support.tokenizer_zoo import PROSE

_DESCRIBED = {"type": "string", "description": PROSE[:80]}
BODIES = {
    "prose": {"messages": [{"role": "user", "content": "Good morning, all. " * 3150}]},
    "token ids": {"input_ids": list(range(10_000, 20_000))},
    "agent": {
        "tools": [tool(f"tool_{number}", a=_DESCRIBED, b=_DESCRIBED, c=_DESCRIBED) for number in range(30)],
        "messages": [{"role": "user", "content": PROSE[at : at + 1000]} for at in range(0, 40_000, 1000)],
    },
}


@pytest.mark.parametrize("side", ["check", "parse"])
@pytest.mark.parametrize("name", BODIES)
def test_nesting(benchmark, side, name):
    body = msgspec.json.encode(BODIES[name])
    benchmark.group = f"nesting, {len(body) // 1000} kB of {name}"
    if side == "check":
        benchmark(nests_deeper, body, MAX_DEPTH)
    else:
        benchmark(msgspec.json.decode, body)
