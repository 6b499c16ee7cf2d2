"""Pictures to test with, as Pillow images, files and URLs."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from smg._core import PixelPacker
from smg.vision.codec import identify
from smg.vision.limits import MOST_PIXELS


def photo(width, height, seed=0):
    """Blurred colours with grain."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(0, 256, (9, 13, 3), np.uint8)).resize((width, height))
    grain = rng.integers(-6, 7, (height, width, 1), np.int16)
    return Image.fromarray(np.clip(np.asarray(colours) + grain, 0, 255).astype(np.uint8))


def screenshot(width, height):
    """Text and one-pixel lines, whose edges make a resampling filter overshoot."""
    panel = Image.new("RGB", (211, 97), "white")
    draw = ImageDraw.Draw(panel)
    draw.rectangle((120, 50, 210, 96), fill="black", outline="red")
    for line, colour in enumerate(["black", "blue", "green", "magenta"] * 2):
        draw.text((1, 12 * line), f"{line} for (i = 0; i < n; i++) total += x[i];", fill=colour)
    tiled = np.tile(panel, (height // panel.height + 1, width // panel.width + 1, 1))
    return Image.fromarray(tiled[:height, :width])


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def as_pillow(raster):
    levels = PixelPacker("uint8", 1, (0, 0, 0), (1, 1, 1)).pack(raster, raster.size)
    return Image.fromarray(np.frombuffer(levels, np.uint8).reshape(3, *raster.size[::-1]).transpose(1, 2, 0))


def saved(image, format="BMP", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def image_file(image, format="BMP", **options):
    return identify(saved(image, format, **options), MOST_PIXELS)


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()
