"""What the end-to-end benchmarks send."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benches.fast_engine import ALTERNATIVES
from benches.gateways import MODEL, model_dir
from tests.support.models import qwen3_vl_dir
from tests.support.pictures import data_url, photo, saved

PROSE = "\n".join(topics.values())  # about 700 kB of English and code that ships with CPython
REPLY = "Tokens stream back one by one: naïve café, 東京の天気, and 🙂 included. " * 40
Messages = list[dict[str, Any]]

_SCRATCH = tempfile.TemporaryDirectory(prefix="smg-bench-")
_PARSERS = ("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3")
_TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    "{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def excerpt(i: int, size: int) -> str:
    start = i * 7919 % (len(PROSE) - size)
    return PROSE[start : start + size]


def short_prompt(i: int) -> Messages:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{i}: {excerpt(i, 400)}"}]


def cold_prompt(i: int, characters: int = 60_000) -> Messages:
    """About 16k tokens that share no prefix with an earlier request."""
    return [{"role": "system", "content": f"{i}: {excerpt(i, characters)}"}, {"role": "user", "content": "Sum up."}]


def agent_prompt(i: int) -> Messages:
    """Eight conversations of about 16k tokens and up, each turn extending the one before."""
    turn, who = divmod(i, 8)
    messages = [{"role": "system", "content": f"{who}: {excerpt(who, 60_000)}"}]
    for t in range(turn + 1):
        messages += [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": excerpt(t + who, 300)}]
    return messages


def history_prompt(i: int) -> Messages:
    """200 messages, half of them tool calls, and a new question."""
    messages: Messages = [{"role": "user", "content": "Fix the bug."}]
    for t in range(99):
        function = {"name": f"tool_{t % 40}", "arguments": json.dumps({"path": f"src/{t}.py", "line": t})}
        call = {"id": f"call_{t}", "type": "function", "function": function}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": excerpt(t, 500)}]
    return [*messages, {"role": "user", "content": f"{i}: and now?"}]


def image_prompt(i: int, width: int = 1920, height: int = 1080) -> Messages:
    """A JPEG that no earlier request held."""
    image = {"type": "image_url", "image_url": {"url": data_url(saved(photo(width, height, i), "JPEG", quality=90))}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]


def tools(count: int) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
    functions = ({"name": f"tool_{t}", "description": excerpt(t, 300), "parameters": schema} for t in range(count))
    return [{"type": "function", "function": function} for function in functions]


def _edited(name: str, edit: Callable[[dict[str, Any]], None]) -> str:
    weights = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(model_dir(), tempfile.mkdtemp(dir=_SCRATCH.name), dirs_exist_ok=True, ignore=weights)
    content = json.loads(Path(folder, name).read_text())
    edit(content)
    Path(folder, name).write_text(json.dumps(content))
    return folder


@cache
def tools_model_dir() -> str:
    return _edited("tokenizer_config.json", lambda config: config.update(chat_template=_TEMPLATE_WITH_TOOLS))


@cache
def large_vocabulary_dir() -> str:
    """The model's vocabulary, grown to 200,000 tokens by merging pairs of its words."""

    def grow(tokenizer: dict[str, Any]) -> None:
        vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
        words = [token for token in vocab if token.isascii() and token.isalpha()][:600]
        for first, second in ((first, second) for first in words for second in words):
            if len(vocab) < 200_000 and first + second not in vocab:
                vocab[first + second] = len(vocab)
                merges.append(f"{first} {second}" if isinstance(merges[0], str) else [first, second])

    config = Path(_edited("tokenizer.json", grow), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 200_000}))
    return str(config.parent)


@dataclass
class Workload:
    about: str
    prompt: Callable[[int], Messages]
    clients: int
    requests: int
    tokens: int
    stream: bool = True
    step_seconds: float = 0.0
    model: Callable[[], str] = model_dir
    flags: Sequence[str] = ()
    scheme: str = "grpc"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def per_token(self) -> bool:
        return self.tokens >= 100

    def body(self, i: int) -> bytes:
        body = {"model": MODEL, "messages": self.prompt(i), "max_tokens": self.tokens, "stream": self.stream}
        return json.dumps(body | {"stop": ["\nObservation:", "END OF ANSWER"]} | self.options).encode()


_PACED: dict[str, Any] = {"prompt": short_prompt, "clients": 256, "requests": 256, "tokens": 256, "step_seconds": 0.02}
_ONE_BY_ONE: dict[str, Any] = {"clients": 1, "tokens": 1}
HEADLINE = {
    "stream": Workload("256 paced streams", **_PACED),
    "flood": Workload("tokens as fast as they come", short_prompt, clients=64, requests=512, tokens=512),
    "short": Workload("small whole replies", short_prompt, clients=32, requests=4000, tokens=16, stream=False),
    "single": Workload("one client, first token", short_prompt, requests=500, **_ONE_BY_ONE),
    "cold": Workload("a new 16k-token prompt", cold_prompt, requests=24, **_ONE_BY_ONE),
    "agent": Workload("the next turn of a 16k-token conversation", agent_prompt, requests=160, **_ONE_BY_ONE),
    "image": Workload("a new 1080p JPEG", image_prompt, requests=16, model=qwen3_vl_dir, **_ONE_BY_ONE),
}
WORKLOADS = HEADLINE | {
    "logprobs": Workload(
        "`stream` with five alternatives", options={"logprobs": True, "top_logprobs": ALTERNATIVES}, **_PACED
    ),
    "tools": Workload("`stream` with a tool and both parsers", flags=_PARSERS, options={"tools": tools(1)}, **_PACED),
    "history": Workload(
        "200 messages and 40 tools",
        history_prompt,
        requests=100,
        model=tools_model_dir,
        flags=_PARSERS,
        options={"tools": tools(40)},
        **_ONE_BY_ONE,
    ),
    "vocab-stream": Workload("`stream` with 200k tokens in the vocabulary", model=large_vocabulary_dir, **_PACED),
    "vocab-cold": Workload(
        "`cold` with that vocabulary", cold_prompt, requests=24, model=large_vocabulary_dir, **_ONE_BY_ONE
    ),
    "http-stream": replace(HEADLINE["stream"], about="`stream` from an HTTP worker", scheme="http"),
    "http-short": replace(HEADLINE["short"], about="`short` from an HTTP worker", scheme="http"),
}
