"""Brings a grey image of 16 or 32 bits to 8. Pillow's own conversion clips it at 255."""

from typing import Any

import numpy as np
from PIL import Image

# TIFF's tags.
PHOTOMETRIC, BITS, SAMPLE_FORMAT = 262, 258, 339
# A range of which an image uses less than this share would leave it under 16 greys.
MIN_RANGE_SHARE = 1 / 16


def range_of(mode: str, low: float, high: float) -> tuple[float, float]:
    """Black and white. No file says what they are, so they are the nearest usual ones that hold
    the values, or else the image's own darkest and brightest."""
    whites = {"F": (1, 255, 65535), "I": (255, 65535, 2**31 - 1, 2**32 - 1)}.get(mode, (65535,))
    white = next((white for white in whites if low >= 0 and high <= white), None)
    if white is not None and (high >= white * MIN_RANGE_SHARE or low == high):
        return 0, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def in_eight_bits(image: Image.Image, tags: dict[int, Any]) -> Image.Image:
    """`tags` are those of a TIFF file. NaN is black, and infinities are black and white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and tags.get(BITS) == (32,) and tags.get(SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow has only signed integers
    finite = values[np.isfinite(values)]
    ends = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    black, white = range_of(image.mode, *ends)
    shares = (values.astype(np.float64) - black) / (white - black)
    if tags.get(PHOTOMETRIC) == 0:  # white is zero
        shares = 1 - shares
    return Image.fromarray(np.rint(np.nan_to_num(shares.clip(0, 1)) * 255).astype(np.uint8))
