"""Every family against its published processor."""

import asyncio
import random

import pytest
import torch

from smg.images import ImageFile, Size
from tests.support.pictures import image_file, photo, screenshot
from tests.support.vision_models import BUILDERS, joined, model

SIZES = [(1, 1), (37, 23), (336, 336), (640, 481), (299, 701), (1500, 90), (60, 1100), (1283, 1021)]
# In levels of 255. Llama 4's processor resizes with torchvision and normalizes in bfloat16.
TOLERANCES = {"llama4": 2, "phi3_v": 0.05}


def compare(name, text, images, overrides=None):
    subject = model(name)
    vision, files = subject.vision(overrides), [image_file(image) for image in images]
    prepared = asyncio.run(vision.prepare(subject.encode(text), files, "float32"))
    expected = subject.expected(text, images, **(overrides or {}))
    assert prepared.ids.tolist() == expected["input_ids"][0].tolist()
    assert vision.expand(subject.encode(text), files) == prepared.ids
    for key in {"image_grid_thw", "image_sizes", "aspect_ratios"} & expected.keys():
        assert joined(prepared.per_image[key]).tolist() == expected[key].tolist()
    if "aspect_ratios" in prepared.per_image:
        ratios = subject.processor.image_processor(images, **(overrides or {}), return_tensors="pt")["aspect_ratios"]
        assert joined(prepared.per_image["aspect_ratios"]).tolist() == ratios.tolist()

    ours, theirs = joined(prepared.pixels), expected["pixel_values"]
    if prepared.pixel_mask:  # transformers adds an axis for the prompt
        theirs = theirs[0]
        assert torch.equal(joined(prepared.pixel_mask).bool(), expected["pixel_attention_mask"][0].bool())
    assert ours.shape == theirs.shape
    levels = (ours - theirs).abs() * 255 * min(subject.processor.image_processor.image_std)
    assert levels.max() < TOLERANCES.get(name, 0.001)


@pytest.mark.parametrize(
    ("name", "size"),
    # Idefics3 covers SmolVLM's code at a fraction of its pixels.
    [(name, size) for name in BUILDERS for size in (SIZES[3:6] if name == "smolvlm" else SIZES)],
    ids=str,
)
def test_one_image(name, size):
    """A screenshot with a photograph over one corner."""
    image = screenshot(*size)
    image.paste(photo(size[0] // 2 + 1, size[1] // 2 + 1))
    compare(name, f"See {model(name).placeholder} there", [image])


@pytest.mark.parametrize("name", BUILDERS)
def test_several_images_among_newlines(name):
    text = "{0}\n\na\n{0}{0}\nb".format(model(name).placeholder)
    compare(name, text, [photo(900, 100), screenshot(500, 60), photo(50, 400)])


@pytest.mark.parametrize("newlines", [0, 1, 2, 27, 28, 29, 30, 31, 64])
def test_gemma_joins_newlines_as_its_tokenizer_does(newlines):
    subject, image = model("gemma3"), photo(8, 8)
    text = ("\n" * newlines).join(["a", subject.placeholder, subject.placeholder, "b"])
    expected = subject.encode(text.replace(subject.placeholder, subject.processor.full_image_sequence))
    assert subject.vision().expand(subject.encode(text), [image_file(image)] * 2) == expected


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("smolvlm", {"size": {"longest_edge": 512}}),
        ("smolvlm", {"size": {"longest_edge": 701}}),
        ("smolvlm", {"do_image_splitting": False, "size": {"longest_edge": 600}}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 1000, "longest_edge": 50_000}}),
        ("qwen3_vl", {"resample": 2, "image_mean": [0.1, 0.2, 0.3]}),
        ("llava", {"size": {"shortest_edge": 201}}),
        ("llama4", {"max_patches": 4, "resize_to_max_canvas": True}),
    ],
    ids=str,
)
def test_overrides(name, overrides):
    compare(name, model(name).placeholder, [screenshot(431, 290)], overrides)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "smolvlm", "idefics3", "llava_next", "llama4"])
def test_token_counts_over_many_sizes(name):
    rng, vision, prompt = random.Random(0), model(name).vision(), model(name).prompt(1)
    for _ in range(500):
        step = rng.choice([1, 1, 14, 16, 112])
        size = Size(*(step * rng.randint(1 + 30 // step, rng.choice([700, 5000]) // step) for _ in range(2)))
        ids = vision.expand(prompt, [ImageFile(b"", "", "image/png", size)])
        expected = model(name).processor._get_num_multimodal_tokens([size[::-1]])["num_image_tokens"]
        assert [ids.count(vision.image_token_id)] == expected, size
