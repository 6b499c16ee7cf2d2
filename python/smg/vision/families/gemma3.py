"""Gemma 3: the image squeezed into one tile."""

from collections.abc import Mapping
from typing import Any, ClassVar

from smg._core import Raster
from smg.images import Size
from smg.vision.families.base import Box, Count, Family, Mean, Plan, Resample, Std, View


class Gemma3(Family, frozen=True, kw_only=True):
    anchor = placeholder = "<start_of_image>"
    image_token = "<image_soft_token>"
    markers = ("<start_of_image>", "<image_soft_token>", "<end_of_image>")
    joins_newlines = True
    rows_key = "num_patches"
    assumed: ClassVar[Mapping[str, Any]] = {"do_resize": True, "do_pan_and_scan": False}
    tunable = ("resample",)

    image_mean: Mean = (0.5, 0.5, 0.5)
    image_std: Std = (0.5, 0.5, 0.5)
    resample: Resample = 2
    size: Box = Box(224, 224)
    image_seq_length: Count

    @classmethod
    def from_model(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"image_seq_length": config.get("mm_tokens_per_image", 256)}

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (3, self.size.height, self.size.width)

    def plan(self, size: Size) -> Plan:
        return Plan(["\n\n<start_of_image>", self.image_seq_length, "<end_of_image>\n\n"], 1)

    def views(self, image: Raster) -> list[View]:
        return [View(self.resize(image, self.size.size), self.size.size)]
