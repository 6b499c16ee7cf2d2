"""Detokenizing 4,000 tokens one at a time, beside the plain reference and the stream decoder of tokenizers 0.x."""

import pytest
from tokenizers.decoders import DecodeStream

from smg._core import TokenIds
from tests.reference.detokenizer import Detokenizer
from tests.support.tokenizer_zoo import PROSE, native, oracle


@pytest.mark.parametrize("side", ["smg", "reference", "tokenizers"])
@pytest.mark.parametrize("name", ["smollm2", "mistral", "bert"])
def test_detokenize(benchmark, side, name):
    benchmark.group = f"detokenize 4000 tokens, {name}"
    theirs = oracle(name)
    ids = theirs.encode("naïve café, 東京の天気, and 🙂. " * 20 + PROSE[:30_000]).ids[:4000]
    if side == "smg":
        benchmark(native(name).decode, TokenIds(ids), True)  # pushes token by token, as the token loop does
    elif side == "reference":
        benchmark(lambda: list(map(Detokenizer(theirs, True).push, ids)))
    else:
        benchmark(lambda: [stream.step(theirs, token) for stream in [DecodeStream()] for token in ids])
