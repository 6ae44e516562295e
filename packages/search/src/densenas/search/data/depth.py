"""Images with more than 8 bits a value, and the range of values that becomes black to white."""

import io
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

PixelRange = tuple[float, float]
FULL_16_BITS: PixelRange = (0, 2**16 - 1)
# The key in an image's `info` for the least and the greatest value that its file holds.
STORED_RANGE = "densenas-stored-range"
_USUAL_BITS = (8, 10, 12, 14, 16)
# Values that fill less of a usual range than this, as a thermal camera's do, get their own.
_LEAST_FILL = 0.2


def deep_values(image: Image.Image, file: Path | IO[bytes] | None = None) -> NDArray[Any] | None:
    """None for an image of 8 bits. Pillow cuts colour to those, so that is read from its `file`."""
    if image.mode[0] in "IF":
        return np.asarray(image)
    if file is None or not image.mode.startswith("RGB"):
        return None
    if isinstance(image, TiffImageFile) and max(image.tag_v2[BITSPERSAMPLE]) > 8:
        with tifffile.TiffFile(io.BytesIO(_content(file))) as tiff:
            page = tiff.pages.first
            return np.moveaxis(page.asarray(), page.axes.index("S"), -1)[..., :3]
    if isinstance(image, PngImageFile) and str(image.tile[0].args).startswith(
        ("RGB;16", "RGBA;16")
    ):
        return imagecodecs.png_decode(_content(file))[..., :3]
    return None


def _content(file: Path | IO[bytes]) -> bytes:
    if isinstance(file, Path):
        return file.read_bytes()
    file.seek(0)
    return file.read()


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
