"""Phi-3-V's preprocessing in Pillow and torch. transformers has no processor for it."""

import json
import math
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import normalize, to_tensor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

TILE = 336


class Phi3VProcessor:
    def __init__(self, tokenizer, num_crops):
        self.tokenizer, self.num_crops = tokenizer, num_crops
        self.image_processor = self
        self.image_std = OPENAI_CLIP_STD

    def save_pretrained(self, folder):
        Path(folder, "preprocessor_config.json").write_text(json.dumps({"num_crops": self.num_crops}))

    def __call__(self, text, images, **_):
        canvases = [self.canvas(image) for image in images[0]]
        first, *others = text[0].split("<|image|>")
        for canvas, after in zip(canvases, others, strict=True):
            across, down = (12 * side // TILE for side in canvas.size)
            first += "<|image|>" * (down * (across + 1) + 1 + 12 * 13) + "<s>" + after
        return {
            "input_ids": torch.tensor([self.tokenizer.encode(first, add_special_tokens=False)]),
            "pixel_values": torch.stack([self.tiles(canvas) for canvas in canvases]),
            "image_sizes": torch.tensor([canvas.size[::-1] for canvas in canvases]),
        }

    def canvas(self, image):
        if image.width < image.height:
            return self.canvas(image.transpose(Image.TRANSPOSE)).transpose(Image.TRANSPOSE)
        ratio, across = image.width / image.height, self.num_crops
        while across * math.ceil(across / ratio) > self.num_crops:
            across -= 1
        image = image.resize((across * TILE, int(across * TILE / ratio)), Image.BILINEAR)
        missing = -image.height % TILE
        return ImageOps.expand(image, (0, missing // 2, 0, missing - missing // 2), "white")

    def tiles(self, canvas):
        values = normalize(to_tensor(canvas), OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        tiles = [torch.nn.functional.interpolate(values[None], (TILE, TILE), mode="bicubic")[0]]
        tiles += [tile for row in values.split(TILE, 1) for tile in row.split(TILE, 2)]
        return torch.stack(tiles + [torch.zeros(3, TILE, TILE)] * (self.num_crops + 1 - len(tiles)))
