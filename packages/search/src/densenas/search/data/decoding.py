"""From an image file to the pixels that a network sees."""

import warnings
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from densenas.core.errors import DensenasError
from densenas.core.model import Preprocessing

MAX_PIXELS = 160_000_000
# Left, top, right and bottom, as fractions of the frame.
Box = tuple[float, float, float, float]


class UnreadableImageError(DensenasError):
    """One image cannot be decoded."""


def decode(file: Path | IO[bytes], name: str, at_least_px: int | None = None) -> Image.Image:
    try:
        quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with quiet, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least_px:
                # A JPEG decodes several times faster at a half, a quarter or an eighth.
                image.draft(None, (at_least_px, at_least_px))
            return plain(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UnreadableImageError(f"{name} is over the limit of {limit}. Shrink it.") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not an image"
        raise UnreadableImageError(f"Cannot read {name}: {cause}. Replace or remove it.") from None


def plain(image: Image.Image) -> Image.Image:
    """8-bit grey or RGB, with anything transparent laid on white."""
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16 bits at 255.
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def resized(
    image: Image.Image, preprocessing: Preprocessing, box: Box = (0, 0, 1, 1)
) -> NDArray[np.uint8]:
    """The part in `box` as [height, width, channels], at the network's input size."""
    height, width = preprocessing.input_size
    image = image.convert("L" if len(preprocessing.mean) == 1 else "RGB")
    left, top, right, bottom = box
    region = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    image = image.resize(
        (width, height), Image.Resampling[preprocessing.interpolation.upper()], region
    )
    return np.asarray(image).reshape(height, width, -1)


def evaluation_box(image: Image.Image, preprocessing: Preprocessing) -> Box:
    if preprocessing.crop_fraction is None:
        return (0, 0, 1, 1)
    height, width = preprocessing.input_size
    scale = preprocessing.crop_fraction * min(image.width / width, image.height / height)
    x, y = scale * width / image.width / 2, scale * height / image.height / 2
    return (0.5 - x, 0.5 - y, 0.5 + x, 0.5 + y)
