"""Images with more than 8 bits a value, and the range of values that becomes black to white."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PixelRange = tuple[float, float]
FULL_16_BITS: PixelRange = (0, 2**16 - 1)
# The key in an image's `info` for the least and the greatest value that its file holds.
STORED_RANGE = "densenas-stored-range"
_USUAL_BITS = (8, 10, 12, 14, 16)
# Values that fill less of a usual range than this, as a thermal camera's do, get their own.
_LEAST_FILL = 0.2
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def deep_values(
    image: Image.Image, reopen: Callable[[], Image.Image] | None = None
) -> NDArray[Any] | None:
    """None for an image of 8 bits. Colour needs an `image` that is not loaded yet, and `reopen`."""
    if image.mode[0] in "IF":
        return np.asarray(image)
    tiles = getattr(image, "tile", [])
    raw_mode = _raw_mode(tiles[0]) if tiles else ""
    if not (reopen and raw_mode.startswith("RGB") and raw_mode[-4:] in _OTHER_BYTE):
        return None
    # Pillow keeps only each value's high byte. Told the other byte order, it keeps the low one.
    swapped = raw_mode[:-4] + _OTHER_BYTE[raw_mode[-4:]]
    high = np.asarray(image).astype(np.uint16)
    with reopen() as low:
        vars(low)["tile"] = [
            t._replace(args=swapped if t.args == raw_mode else (swapped, *t.args[1:]))
            for t in tiles
        ]
        values: NDArray[np.uint16] = high << 8 | np.asarray(low)
    return values[..., :3]


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> Image.Image:
    """Without a range, integers span 16 bits, and floats 0 to 1 and whatever lies beyond."""
    finite = values[np.isfinite(values)]
    stored = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    own = (min(stored[0], 0), max(stored[1], 1)) if values.dtype.kind == "f" else FULL_16_BITS
    low, high = pixel_range or own
    scaled = np.nan_to_num((values.astype(float) - low) * 255 / (high - low))
    image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    image.info[STORED_RANGE] = stored
    return image


def range_for(stored: NDArray[np.float32]) -> PixelRange | None:
    """From each image's least and greatest value, which are NaN at 8 bits.

    One image in a hundred may lie outside, so that a stray one does not darken the rest.
    """
    if not len(stored := stored[~np.isnan(stored[:, 0])]):
        return None
    low = float(np.quantile(stored[:, 0], 0.01, method="lower"))
    high = float(np.quantile(stored[:, 1], 0.99, method="higher"))
    top = next((top for top in (1, *(2**bits - 1 for bits in _USUAL_BITS)) if high <= top), None)
    if top and low >= 0 and high - low >= _LEAST_FILL * top:
        return (0, top)
    return (low, high if high > low else low + 1)


def describe_range(pixel_range: PixelRange) -> str:
    bits = next((f" ({n} bits)" for n in _USUAL_BITS if pixel_range == (0, 2**n - 1)), "")
    return (
        f"Images of more than 8 bits are scaled from {pixel_range[0]:g} to {pixel_range[1]:g}"
        f"{bits}. Give --pixel-range LO:HI for another range."
    )
