"""Qwen2-VL and its successors: the image keeps its shape, and becomes a list of patches."""

import math
from typing import Annotated, Any

from msgspec import Meta

from smg._core import Raster
from smg.images import Size
from smg.vision.families.base import Count, Family, Plan, View

_Area = Annotated[int, Meta(ge=1, le=1 << 27)]
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


class Qwen(Family, frozen=True, kw_only=True):
    anchor = image_token = "<|image_pad|>"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    markers = ("<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>")
    rows_key = "patches_per_image"
    tunable = ("max_pixels", "min_pixels", "resample", "size")

    min_pixels: _Area = 56 * 56
    max_pixels: _Area = 28 * 28 * 1280
    patch_size: Count = 14
    merge_size: Count = 2
    temporal_patch_size: Count = 2

    def __post_init__(self) -> None:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"`min_pixels` ({self.min_pixels}) is above `max_pixels` ({self.max_pixels})")

    @classmethod
    def respell(cls, settings: dict[str, Any]) -> dict[str, Any]:
        size = settings.get("size", {})
        if not isinstance(size, dict) or size.keys() - {*_SIZE_KEYS, *_SIZE_KEYS.values()}:
            raise ValueError("`size` takes `shortest_edge` and `longest_edge`, each a number of pixels in all")
        return {_SIZE_KEYS.get(key) or str(key): value for key, value in size.items() if value is not None} | settings

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (3 * self.temporal_patch_size * self.patch_size**2,)

    def plan(self, size: Size) -> Plan:
        across, down = (side // self.patch_size for side in self._fit(*size))
        return Plan([across * down // self.merge_size**2], across * down, {"image_grid_thw": (1, down, across)})

    def views(self, image: Raster) -> list[View]:
        fitted = self.resize(image, self._fit(*image.size))
        return [View(fitted, (self.patch_size, self.patch_size), self.merge_size, self.temporal_patch_size)]

    def _fit(self, width: int, height: int) -> Size:
        """The nearest size in whole tokens whose area is within the bounds."""
        step, sides = self.patch_size * self.merge_size, (width, height)
        steps = [round(side / step) for side in sides]
        area = math.prod(steps) * step**2
        if area > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            steps = [max(1, math.floor(side / shrink / step)) for side in sides]
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            steps = [math.ceil(side * grow / step) for side in sides]
        return Size(steps[0] * step, steps[1] * step)
