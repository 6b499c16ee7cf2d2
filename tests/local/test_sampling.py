import random
from collections import Counter

import pytest
import torch
import transformers

from smg.local.request import Sampling
from smg.local.sampling import Sampler


@pytest.mark.parametrize("seed", range(12))
def test_draws_follow_transformers_distribution(seed):
    rng = random.Random(seed)
    options = Sampling(
        temperature=rng.choice([0.5, 1.0, 2.0]),
        top_k=rng.choice([3, 6, 99]),
        top_p=rng.choice([0.6, 0.9, 1.0]),
        min_p=rng.choice([0.0, 0.3]),
        repetition_penalty=rng.choice([0.5, 1.0, 2.0]),
        seed=seed,
    )
    logits, prompt = torch.tensor([rng.gauss(0, 1) for _ in range(10)]), [0, 1, 1, 2]
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        transformers.TemperatureLogitsWarper(options.temperature),
        transformers.TopKLogitsWarper(options.top_k),
        transformers.TopPLogitsWarper(options.top_p),
        transformers.MinPLogitsWarper(options.min_p),
    ]
    expected = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), logits[None]).softmax(-1)[0]
    counts = Counter(Sampler(options, prompt, index).draw(logits) for index in range(800))
    assert [counts[token] / 800 for token in range(10)] == pytest.approx(expected.tolist(), abs=0.06)
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0, 0]),  # it alone counts the prompt
        ({"logit_bias": {2: 3.5}}, [2, 2, 2, 2, 2]),
    ],
)
def test_penalties_and_bias(options, expected):
    sampler, logits = Sampler(Sampling(temperature=0, **options), [0], 0), torch.tensor([3.0, 2.0, 0.0])
    assert [sampler.draw(logits) for _ in expected] == expected


def test_extreme_options_do_not_overflow():
    options = Sampling(temperature=1e-5, repetition_penalty=1e-45, logit_bias={1: 3e38})
    assert Sampler(options, [1], 0).draw(torch.tensor([3.0, 2.0])) == 1
