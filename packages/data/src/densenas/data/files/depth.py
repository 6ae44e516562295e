"""Images with more than 8 bits a value, and the range of values that becomes black to white."""

from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from densenas.core.resize import opencv

PixelRange = tuple[float, float]
FULL_16_BITS: PixelRange = (0, 2**16 - 1)
# The key in an image's `info` for the least and the greatest value that its file holds.
STORED_RANGE = "densenas-stored-range"
# The key for whether its values cannot be meant for the range that it was scaled by.
OFF_SCALE = "densenas-off-scale"
_USUAL_BITS = (8, 10, 12, 14, 16)
_USUAL_TOPS = (1, *(2**bits - 1 for bits in _USUAL_BITS))
_STRAY_SHARE = 0.01
# A large image is worked on in strips, since a copy of it in floats may not fit in memory.
STRIP_ROWS = 256
# Values that fill less of a usual range than this, as a thermal camera's do, get their own.
_LEAST_FILL = 0.2


def deep_values(image: Image.Image, file: IO[bytes] | None = None) -> NDArray[Any] | None:
    """None for an image of 8 bits. The last of two or four channels is alpha.

    Pillow cuts colour and alpha to 8 bits, so those are read from the image's `file`.
    """
    is_deep_png = isinstance(image, PngImageFile) and file and ";16" in str(image.tile[0].args)
    if image.mode[0] in "IF" and not (is_deep_png and image.has_transparency_data):
        return np.asarray(image)
    if file is None:
        return None
    if is_deep_png:
        file.seek(0)
        return imagecodecs.png_decode(file.read())
    if not image.mode.startswith("RGB"):
        return None
    if isinstance(image, PpmImageFile) and image.tile[0].args == ("RGB", FULL_16_BITS[1]):
        file.seek(0)
        return np.asarray(opencv().imdecode(np.frombuffer(file.read(), np.uint8), -1)[..., ::-1])
    if not isinstance(image, TiffImageFile) or max(image.tag_v2[BITSPERSAMPLE]) <= 8:
        return None
    file.seek(0)
    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        values = np.moveaxis(page.asarray(), page.axes.index("S"), -1)[..., : len(image.mode)]
        if page.extrasamples[:1] == (tifffile.EXTRASAMPLE.ASSOCALPHA,):
            for row in values:
                whole = row[:, :3] / row[:, 3:].clip(1) * FULL_16_BITS[1]
                row[:, :3] = whole.round().clip(*FULL_16_BITS)
        return values


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> Image.Image:
    """Without a range, integers span 16 bits, and floats 0 to 1 and whatever lies beyond."""
    levels, floats = np.empty(values.shape, np.uint8), values.dtype.kind == "f"
    colours = levels
    if values.shape[2:] in ((2,), (4,)):  # Alpha spans 16 bits, whatever the colours do.
        levels[..., -1] = (values[..., -1] / np.float32(257)).round()
        values, colours = values[..., :-1], levels[..., :-1]
    finite = values[np.isfinite(values)] if floats else values
    stored = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    own = (min(stored[0], 0), max(stored[1], 1)) if floats else FULL_16_BITS
    (low, high), far = pixel_range or own, 0
    for top in range(0, len(values), STRIP_ROWS):
        strip = values[top : top + STRIP_ROWS].astype(float)
        scaled = np.nan_to_num((strip - low) * 255 / (high - low))
        colours[top : top + STRIP_ROWS] = scaled.round().clip(0, 255)
        far += int(np.count_nonzero((scaled < -255) | (scaled > 510)))
    # Any range but that of a number of bits may be a window, which is meant to clip a lot.
    allowed = _STRAY_SHARE if low == 0 and high in _USUAL_TOPS else 1 - _STRAY_SHARE
    is_fraction = floats and 0 < stored[1] <= 1 and high >= 255
    image = Image.fromarray(levels)
    image.info[STORED_RANGE] = stored
    image.info[OFF_SCALE] = far > allowed * values.size or is_fraction
    return image


def range_for(stored: NDArray[np.float32]) -> PixelRange | None:
    """From each image's least and greatest value, which are NaN at 8 bits.

    One image in a hundred may lie outside, so that a stray one does not darken the rest.
    """
    if not len(stored := stored[~np.isnan(stored[:, 0])]):
        return None
    low = float(np.quantile(stored[:, 0], 0.01, method="lower"))
    high = float(np.quantile(stored[:, 1], 0.99, method="higher"))
    top = next((top for top in _USUAL_TOPS if high <= top), None)
    if top and low >= 0 and high - low >= _LEAST_FILL * top:
        return (0, top)
    return (low, high if high > low else low + 1)


def describe_range(pixel_range: PixelRange) -> str:
    bits = next((f" ({n} bits)" for n in _USUAL_BITS if pixel_range == (0, 2**n - 1)), "")
    return (
        f"Images of more than 8 bits are scaled from {pixel_range[0]:g} to {pixel_range[1]:g}"
        f"{bits}. Give --pixel-range LO:HI for another range."
    )
