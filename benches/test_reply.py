"""Decoding, stop matching and event encoding for 1,000 tokens, each beside the plain reference."""

import pytest

from tests.reference.reply import Choice, chat_stream
from tests.support.replies import HEAD, PROTOS, Driven, responses
from tests.support.tokenizer_zoo import PROSE, native

STOPS = ["\nObservation:", "END OF ANSWER", "the the the", "</answer>"]
# Each stage is measured as the whole path with that stage added.
STAGES = {"decode": (False, []), "decode, match stops": (False, STOPS), "decode, match stops, encode": (True, STOPS)}


@pytest.mark.parametrize("side", ["smg", "reference"])
@pytest.mark.parametrize("stage", STAGES)
def test_token_path(benchmark, side, stage):
    benchmark.group = f"1000 tokens: {stage}"
    tokenizer, (stream, stops) = native("smollm2"), STAGES[stage]
    ids = tokenizer.encode(PROSE[:10_000], False).tolist()[:1000]
    messages = [message.SerializeToString() for message in responses("vllm", [[token] for token in ids])]

    def ours():
        feed = Driven(tokenizer, stream=stream, stops=stops).leg.feed
        for message in messages:  # a call from Python for each, which a connection does not make
            feed(message)

    def reference():
        parsed, choice = map(PROTOS["vllm"].GenerateResponse.FromString, messages), Choice(tokenizer.token_bytes, stops)
        return chat_stream(parsed, choice, HEAD) if stream else [choice.step(m.chunk.token_ids) for m in parsed]

    benchmark(ours if side == "smg" else reference)
