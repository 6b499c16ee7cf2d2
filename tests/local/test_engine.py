"""Real weights, against transformers."""

import json
import re

import pytest
import torch

from tests.local.clients import DIALECTS, chat_ids, generated, streamed_ids

QUESTIONS = ["Count to ten.", "Tell me a long story about a fox, a crow and a piece of cheese.", "Why is the sky blue?"]


@pytest.fixture(scope="module")
def answers(smol):
    prompts = [chat_ids(smol, question) for question in QUESTIONS]
    return [(prompt, generated(smol.network, prompt, 8)) for prompt in prompts]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_greedy_output_equals_transformers(smol_clients, answers, dialect):
    prompt, answer = answers[DIALECTS.index(dialect)]
    assert smol_clients[dialect].ids(prompt, 8) == answer


def test_greedy_output_equals_transformers_in_a_batch_with_staggered_arrivals(smol, smol_clients, answers):
    rows = []
    with smol.network.register_forward_hook(lambda _, __, output: rows.append(len(output.logits))):
        calls = []
        for client, (prompt, _) in zip(smol_clients.values(), answers, strict=True):
            call = client.start(prompt, 8)
            calls.append((next(call), call))
        assert [streamed_ids([first, *call]) for first, call in calls] == [answer for _, answer in answers]
    assert max(rows) == 3


def test_logprobs_equal_transformers(smol, smol_clients, answers):
    prompt, answer = answers[0]
    complete = smol_clients["sglang"].whole(prompt, 3, logprobs=2, prompt_logprobs=2)
    ids = prompt + answer[:3]
    with torch.inference_mode():
        expected = smol.network(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    before, after = complete.input_logprobs, complete.output_logprobs
    values = [entry.value for entry in before.token_logprobs[1:]] + list(after.token_logprobs)
    assert values == pytest.approx(expected[range(len(expected)), ids[1:]].tolist(), abs=1e-3)
    tops = [list(top.token_ids) for top in (*before.top_logprobs[1:], *after.top_logprobs)]
    assert tops == expected.topk(2).indices.tolist()


def test_a_schema_is_followed_to_its_end(smol, smol_clients):
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"], "additionalProperties": False}
    prompt = chat_ids(smol, "What is the capital of France?")
    complete = smol_clients["sglang"].whole(prompt, 24, json_schema=json.dumps({"type": "object", **schema}))
    assert complete.finish_reason == "stop"
    assert json.loads(smol.tokenizer.decode(complete.output_ids[:-1])) == {"city": "Paris"}


def test_a_regex_is_followed_to_its_end(smol, smol_clients):
    ids = smol_clients["trtllm"].ids(chat_ids(smol, "Name a year."), 8, regex=r"1\d{3}")
    assert re.fullmatch(r"1\d{3}", smol.tokenizer.decode(ids))
