"""Other architectures, as small random networks: each keeps its positions and its cache its own way."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from tests.local.clients import generated, served, streamed_ids, wire

IMAGE, START = 90, 91
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 100, "num_key_value_heads": 1, "initializer_range": 0.3, "pad_token_id": 0, **SIZES}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
GEMMA = TEXT | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"image_size": 8, "patch_size": 2, **SIZES}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}

TEXT_MODELS = {
    "learned positions": hf.GPT2Config(vocab_size=100, n_embd=16, n_layer=2, n_head=2, initializer_range=0.3),
    "sliding window": hf.Gemma3TextConfig(**GEMMA),
    "recurrent state": hf.Lfm2Config(layer_types=["conv", "full_attention"], **TEXT),
    "no attention": hf.MambaConfig(vocab_size=100, hidden_size=16, num_hidden_layers=2, initializer_range=0.3),
}
# A config, its image's count of tokens, the shape of its pixels, and its other tensors.
VISION_MODELS = {
    "llava": (
        hf.LlavaConfig(
            text_config=hf.LlamaConfig(**TEXT), vision_config=hf.CLIPVisionConfig(**VISION), image_token_index=IMAGE
        ),
        16,
        (1, 3, 8, 8),
        {},
    ),
    "gemma3": (
        hf.Gemma3Config(
            text_config=GEMMA,
            vision_config=VISION,
            mm_tokens_per_image=4,
            image_token_index=IMAGE,
            tie_word_embeddings=False,
        ),
        4,
        (1, 3, 8, 8),
        {},
    ),
    "qwen2-vl": (
        hf.Qwen2VLConfig(
            text_config=TEXT | MROPE,
            vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
            image_token_id=IMAGE,
            vision_start_token_id=START,
        ),
        6,
        (24, 24),
        {"image_grid_thw": torch.tensor([[1, 4, 6]])},
    ),
}


def built(loader, config):
    torch.manual_seed(0)
    network = loader.from_config(config).eval()
    network.generation_config.eos_token_id = None
    return network


@pytest.mark.parametrize("config", TEXT_MODELS.values(), ids=TEXT_MODELS)
def test_concurrent_output_equals_transformers(smol, config):
    network = built(hf.AutoModelForCausalLM, config)
    prompts = [[5, 6, 7], [10 + index % 71 for index in range(300)], list(range(20, 31))]
    with served(replace(smol, network=network)) as clients:
        calls = [clients["sglang"].start(prompt, 20, ignore_eos=True, n=2) for prompt in prompts]
        replies = [streamed_ids(each for each in call if each.chunk.index == 1) for call in calls]
    assert replies == [generated(network, prompt, 20) for prompt in prompts]


@pytest.mark.parametrize("family", VISION_MODELS)
def test_an_image_beside_text_equals_transformers(smol, family):
    config, count, shape, others = VISION_MODELS[family]
    network = built(hf.AutoModelForImageTextToText, config)
    for parameter in network.parameters():  # Gemma's projector starts at zero, which would hide the image
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    prompt, text, pixels = [5, START, *[IMAGE] * count, 6, 7], list(range(20, 50)), torch.randn(shape)
    sent = {name: wire(tensor) for name, tensor in others.items()}
    inputs = {"mm_inputs": {"pixel_values": wire(pixels), "model_specific_tensors": sent}}
    with served(replace(smol, network=network, processor=object())) as clients:
        calls = [
            clients["sglang"].start(ids, 20, ignore_eos=True, extra=extra)
            for ids, extra in ((prompt, inputs), (text, {}))
        ]
        replies = [streamed_ids(call) for call in calls]
    kinds = {"gemma3": "token_type_ids", "qwen2-vl": "mm_token_type_ids"}
    types = {kinds[family]: (torch.tensor([prompt]) == IMAGE).long()} if family in kinds else {}
    assert replies == [
        generated(network, prompt, 20, pixel_values=pixels, **others, **types),
        generated(network, text, 20),
    ]
    assert replies[0] != generated(network, prompt, 20, pixel_values=-pixels, **others, **types)


def test_a_reply_ends_where_the_context_does(smol):
    network = built(hf.AutoModelForCausalLM, TEXT_MODELS["learned positions"])  # 1024 of them
    with served(replace(smol, network=network)) as clients:
        for max_tokens in None, 50:
            complete = clients["vllm"].whole([5] * 1020, max_tokens, ignore_eos=True)
            assert (complete.finish_reason, complete.completion_tokens) == ("length", 4)
