"""Rendering and tokenizing a prompt, beside transformers and tokenizers 0.x."""

import itertools

import pytest
from transformers import AutoTokenizer

from smg.chat import Chat
from smg.prompt.codec import Codec
from tests.support.tokenizer_zoo import HUB_MODELS, PROSE, model_files, native, oracle

CACHE_BYTES = 32 << 20


def encoder(side, name):
    if side == "tokenizers":
        return lambda text: oracle(name).encode(text, add_special_tokens=False)
    return lambda text: native(name, CACHE_BYTES).encode(text, False)


@pytest.mark.parametrize("side", ["smg", "tokenizers"])
@pytest.mark.parametrize(
    ("name", "size"), [("smollm2", 400), *((n, 60_000) for n in ("smollm2", "mistral", "t5", "bert"))]
)
def test_new_prompt(benchmark, side, name, size):
    benchmark.group = f"tokenize {size} new bytes, {name}"
    encode = encoder(side, name)
    starts = ((i, i * 7919 % (len(PROSE) - size)) for i in itertools.count())
    prompts = (f"{i}: {PROSE[start : start + size]}" for i, start in starts)
    encode(next(prompts))
    benchmark.pedantic(encode, setup=lambda: ((next(prompts),), {}), rounds=24)


@pytest.mark.parametrize("side", ["smg", "tokenizers"])
def test_next_turn(benchmark, side):
    benchmark.group = "tokenize the next turn of 60 kB"
    encode, turns = encoder(side, "smollm2"), itertools.count()
    history = f"<|im_start|>{PROSE[:60_000]}<|im_end|>"
    encode(history)
    benchmark.pedantic(encode, setup=lambda: ((f"{history}{next(turns)}{PROSE[-300:]}",), {}), rounds=24)


@pytest.mark.parametrize("side", ["smg", "transformers"])
@pytest.mark.parametrize("count", [1, 41])
def test_render(benchmark, side, count):
    benchmark.group = f"render {count} messages"
    files = model_files(HUB_MODELS["smollm2"])
    messages = [{"role": ("user", "assistant")[i % 2], "content": PROSE[i : i + 300]} for i in range(count)]
    if side == "smg":
        benchmark(Codec(files, None, 0).render, Chat(messages=messages))
    else:
        apply = AutoTokenizer.from_pretrained(files.folder).apply_chat_template
        benchmark(apply, messages, tokenize=False, add_generation_prompt=True)
