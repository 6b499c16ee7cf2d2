"""The core's image paths, written plainly."""

import numpy as np
import torch


def pack(image, dtype, scale, mean, std, patch, merge=1, frames=1):
    values = np.asarray(image)
    if dtype != "uint8":
        values = ((values * scale).astype(np.float32) - np.float32(mean)) / np.float32(std)
    width, height = patch
    squares = values.reshape(image.height // height // merge, merge, height, -1, merge, width, 3)
    patches = squares.transpose(0, 3, 1, 4, 6, 2, 5)[:, :, :, :, :, None].repeat(frames, axis=5)
    return torch.from_numpy(patches).to(getattr(torch, dtype)).contiguous().view(torch.uint8).numpy().tobytes()


def expand(ids, placeholder, replacements):
    remaining = iter(replacements)
    return [new for old in ids for new in (next(remaining) if old == placeholder else [old])]
