import dataclasses

import pytest
import torch
import transformers

from smg.local.model import load
from tests.local.clients import CHAT_MODEL, DIALECTS, served


@pytest.fixture(scope="package")
def smol():
    return load(CHAT_MODEL, device="cpu")


@pytest.fixture(scope="package")
def smol_clients(smol):
    with served(smol) as clients:
        yield clients


@pytest.fixture(scope="package")
def tiny(smol):
    """The real tokenizer before a small random network, for tests that need many steps and no sense."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, max_position_embeddings=30000, initializer_range=0.5, **sizes)
    return dataclasses.replace(smol, network=transformers.LlamaForCausalLM(config).eval())


@pytest.fixture(scope="package")
def clients(tiny):
    with served(tiny) as clients:
        yield clients


@pytest.fixture(params=DIALECTS)
def client(request, clients):
    return clients[request.param]
