"""LLaVA 1.5: the middle square of the image, as CLIP takes it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from smg._core import Raster
from smg.images import Size
from smg.vision.families.base import BLACK, Box, Count, Family, Plan, Side, View, centre


class _Shortest(Struct, frozen=True, forbid_unknown_fields=True):
    shortest_edge: Side


class ClipFamily(Family, frozen=True, kw_only=True):
    """What both LLaVAs take from their CLIP encoder."""

    placeholder = "<image>\n"
    assumed: ClassVar[Mapping[str, Any]] = {"do_resize": True, "do_center_crop": True}

    size: _Shortest = _Shortest(224)
    crop_size: Box = Box(224, 224)
    patch_size: Count
    class_tokens: int

    @classmethod
    def from_model(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        vision = config.get("vision_config") or {}
        if (encoder := vision.get("model_type", "clip_vision_model")) != "clip_vision_model":
            raise ValueError(f"its encoder is {encoder}, not CLIP")
        keeps_class_token = config.get("vision_feature_select_strategy") == "full"
        return {"patch_size": vision.get("patch_size", 14), "class_tokens": int(keeps_class_token)}

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (3, self.crop_size.height, self.crop_size.width)

    @property
    def tile_tokens(self) -> int:
        return (self.crop_size.width // self.patch_size) * (
            self.crop_size.height // self.patch_size
        ) + self.class_tokens


class Llava(ClipFamily, frozen=True, kw_only=True):
    tunable = ("do_pad", "resample", "size")

    do_pad: bool = False

    def plan(self, size: Size) -> Plan:
        return Plan([self.tile_tokens], 1)

    def views(self, image: Raster) -> list[View]:
        if self.do_pad:
            mean_colour = tuple(min(255, max(0, int(mean * 255))) for mean in self.image_mean)
            image = centre(image, (max(image.size), max(image.size)), mean_colour)
        width, height = (int(self.size.shortest_edge * side / min(image.size)) for side in image.size)
        crop = self.crop_size.size
        corner = (-((width - crop.width) // 2), -((height - crop.height) // 2))
        return [View(self.resize(image, (width, height)).place(crop, corner, BLACK), crop)]
