"""A module for each model family, found by the `model_type` in a model's config.json."""

from smg.vision.families.base import Family
from smg.vision.families.gemma3 import Gemma3
from smg.vision.families.idefics3 import Idefics3
from smg.vision.families.llama4 import Llama4
from smg.vision.families.llava import Llava
from smg.vision.families.llava_next import LlavaNext
from smg.vision.families.phi3v import Phi3V
from smg.vision.families.qwen import Qwen

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "idefics3": Idefics3,
    "llama4": Llama4,
    "llava": Llava,
    "llava_next": LlavaNext,
    "phi3_v": Phi3V,
    "qwen2_vl": Qwen,
    "qwen2_5_vl": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "smolvlm": Idefics3,
}
