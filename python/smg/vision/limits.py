"""The bounds on what a request's images may cost."""

from dataclasses import dataclass

MOST_PIXELS = 210_000_000  # the largest phone sensors have 200 million


@dataclass(frozen=True, slots=True)
class FetchLimits:
    image_bytes: int = 64 << 20
    request_bytes: int = 256 << 20
    pixels: int = MOST_PIXELS  # may only be lowered
    images: int = 256
    seconds: float = 30.0  # for all of a request's downloads together
    redirects: int = 5
