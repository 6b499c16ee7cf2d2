import base64
import gc
import random
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from smg._core import PixelPacker, PlaceholderExpander, Raster, TokenIds, blake3_hex, decode_base64, encode_base64
from smg.vision.families.base import CLIP_MEAN, CLIP_STD, pillow_starts_with_height
from tests.reference import media as reference
from tests.support.pictures import as_pillow, noise

DTYPES = ["float32", "float16", "bfloat16", "uint8"]


@pytest.mark.parametrize("resample", [1, 2, 3])
def test_resizing_gives_pillows_bytes(resample):
    rng = random.Random(resample)
    for seed in range(300):
        source, target = ([rng.randint(1, rng.choice([4, 40, 300])) for _ in range(2)] for _ in range(2))
        image, target = noise(*source, seed), tuple(target)
        resized = Raster(image).resize(target, resample, pillow_starts_with_height(source, target))
        assert as_pillow(resized) == image.resize(target, resample), (source, target)


def test_placing_is_pasting():
    rng = random.Random(0)
    for seed in range(300):
        image = noise(rng.randint(1, 9), rng.randint(1, 9), seed)
        size, corner = (rng.randint(1, 9), rng.randint(1, 9)), (rng.randint(-10, 10), rng.randint(-10, 10))
        canvas = Image.new("RGB", size, (1, 2, 3))
        canvas.paste(image, corner)
        assert as_pillow(Raster(image).place(size, corner, (1, 2, 3))) == canvas


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_agrees_with_numpy(dtype):
    rng, settings = random.Random(0), (dtype, 1 / 255, CLIP_MEAN, CLIP_STD)
    for seed in range(60):
        patch, merge, frames = (rng.randint(1, 17), rng.randint(1, 17)), rng.randint(1, 3), rng.randint(1, 3)
        image = noise(*(side * merge * rng.randint(1, 4) for side in patch), seed)
        packed = PixelPacker(*settings).pack(Raster(image), patch, merge, frames)
        assert packed == reference.pack(image, *settings, patch, merge, frames)


def test_a_raster_keeps_the_pixels_that_it_borrows():
    raster = Raster(Image.new("RGB", (2500, 2000), (9, 8, 7)))  # larger than one of Pillow's default blocks
    gc.collect()
    Image.new("RGB", (2500, 2000), "white")
    assert (np.asarray(as_pillow(raster)) == (9, 8, 7)).all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda *_: Raster(Image.new("L", (4, 4))), "mode RGB"),
        (lambda *_: PixelPacker("int8", 1, CLIP_MEAN, CLIP_STD), "not a dtype"),
        (lambda image, _: image.resize((0, 4), 3, False), "does not fit"),
        (lambda image, _: image.resize((1 << 40, 1 << 40), 3, True), "does not fit"),
        (lambda image, _: image.resize((2, 2), 0, False), "filter"),
        (lambda image, _: image.place((0, 1), (0, 0), (0, 0, 0)), "does not fit"),
        (lambda image, packer: packer.pack(image, (3, 2)), "does not fit"),
        (lambda image, packer: packer.pack(image, (0, 2)), "does not fit"),
        (lambda image, packer: packer.pack(image, (2, 2), 0), "does not fit"),
        (lambda image, packer: packer.pack(image, (2, 2), 1, 1 << 62), "does not fit"),
    ],
)
def test_misuse_is_a_value_error(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(Raster(noise(4, 4)), PixelPacker("float32", 1, CLIP_MEAN, CLIP_STD))


def test_expansion_agrees_with_the_reference():
    rng, expander = random.Random(0), PlaceholderExpander(0, 1, [])
    for _ in range(500):
        ids = rng.choices([0, 2, 3], k=rng.randint(0, 8))
        replacements = [rng.choices([0, 1, 1, 4], k=rng.randint(0, 6)) for _ in range(ids.count(0))]
        expanded, runs = expander.expand(TokenIds(ids), [TokenIds(each) for each in replacements])
        assert expanded.tolist() == reference.expand(ids, 0, replacements)
        covered = [[at for offset, length in of_image for at in range(offset, offset + length)] for of_image in runs]
        assert [len(each) for each in covered] == [each.count(1) for each in replacements]
        assert [at for each in covered for at in each] == [at for at, new in enumerate(expanded.tolist()) if new == 1]


@pytest.mark.parametrize("images", [0, 1, 3])
def test_expansion_needs_a_placeholder_for_each_image(images):
    with pytest.raises(ValueError, match=f"2 image placeholder.* {images} image"):
        PlaceholderExpander(0, 0, []).expand(TokenIds([0, 5, 0]), [TokenIds([0])] * images)


def test_base64_in_every_spelling():
    rng = random.Random(0)
    for size in range(130):
        data = rng.randbytes(size)
        assert encode_base64(data) == base64.b64encode(data)
        plain, wrapped = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
        for text in plain, plain.rstrip("="), wrapped, quote(wrapped), base64.urlsafe_b64encode(data).decode():
            assert decode_base64("head," + text, 5) == data


def test_blake3_gives_its_published_vector():
    assert blake3_hex(b"") == "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"
