"""From an image file to the pixels that a network sees."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Box, Preprocessing
from densenas.latency.timing.frames import resize
from densenas.search.data.depth import PixelRange, deep_values, to_8_bits

MAX_PIXELS = 160_000_000
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
INSTALL_HEIC = "Reading HEIC needs the [heic] extra: run `pip install pi-heif`."
_ODD_TIFF = "it is damaged, or is a TIFF of 64-bit floats, of colour floats or of many bands"
# The key in an image's `info` for its upright width and height before any reduction.
STORED_SIZE = "densenas-stored-size"
_ORIENTATION = 0x0112


class UnreadableImageError(DensenasError):
    """One image cannot be decoded."""


@cache
def reads_heic() -> bool:
    if found := find_spec("pi_heif"):
        import_module("pi_heif").register_heif_opener()
    return found is not None


def decode(
    file: Path | IO[bytes],
    name: str,
    at_least_px: int | None = None,
    pixel_range: PixelRange | None = None,
) -> Image.Image:
    """Upright, in 8-bit grey or RGB."""
    if not reads_heic() and name.lower().endswith(HEIC_SUFFIXES):
        raise UnreadableImageError(f"Cannot read {name}. {INSTALL_HEIC}")
    try:
        quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with quiet, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            size = image.size
            if at_least_px:
                # A JPEG decodes several times faster at a half, a quarter or an eighth.
                image.draft(None, (at_least_px, at_least_px))
            found = plain(image, pixel_range, file)
            found.getexif()[_ORIENTATION] = turn = image.getexif().get(_ORIENTATION, 1)
            ImageOps.exif_transpose(found, in_place=True)
            found.info[STORED_SIZE] = size[::-1] if turn in (5, 6, 7, 8) else size
            return found
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UnreadableImageError(f"{name} is over the limit of {limit}. Shrink it.") from None
    except Exception as error:  # Each decoder fails on a damaged file in ways of its own.
        odd = name.lower().endswith((".tif", ".tiff"))
        cause = getattr(error, "strerror", None) or (
            _ODD_TIFF if odd else "it is damaged, or not an image"
        )
        raise UnreadableImageError(f"Cannot read {name}: {cause}. Replace or remove it.") from None


def plain(
    image: Image.Image,
    pixel_range: PixelRange | None = None,
    file: Path | IO[bytes] | None = None,
) -> Image.Image:
    """8-bit grey or RGB, with anything transparent laid on white."""
    if (values := deep_values(image, file)) is not None:
        return to_8_bits(values, pixel_range)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def in_memory(image: Any, name: str, pixel_range: PixelRange | None = None) -> Image.Image:
    """A PIL image, an HWC array or a CHW tensor, upright and in 8-bit grey or RGB."""
    if isinstance(image, Image.Image):
        return plain(ImageOps.exif_transpose(image), pixel_range)
    if hasattr(image, "movedim"):  # A tensor. Asking torch would import it.
        image = (image.movedim(0, -1) if image.dim() == 3 else image).numpy(force=True)
    image = np.asarray(image)
    if image.size and image.dtype.kind == "f" and image.min() >= 0 and image.max() <= 1:
        image = (255 * image).round().astype(np.uint8)
    image = image[..., 0] if image.ndim == 3 and image.shape[-1] == 1 else image
    is_image = image.size and image.ndim > 1 and image.shape[2:] in ((), (3,), (4,))
    if not is_image or image.dtype not in (np.uint8, np.uint16):
        raise DensenasError(
            f"{name.capitalize()} is {image.dtype} {image.shape}. Give PIL images, HWC arrays or "
            "CHW tensors, as uint8, as uint16 or from 0 to 1, and leave normalising out."
        )
    return plain(
        to_8_bits(image, pixel_range) if image.dtype == np.uint16 else Image.fromarray(image)
    )


def as_frame(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """A grey image keeps its one channel until it is small."""
    return np.asarray(image.convert("L") if len(preprocessing.mean) == 1 else image)


def resized(
    image: Image.Image | NDArray[np.uint8],
    preprocessing: Preprocessing,
    box: Box | None = None,
    interpolation: str | None = None,
) -> NDArray[np.uint8]:
    """As [height, width, channels], at the network's input size. By default, as in evaluation."""
    frame = as_frame(image, preprocessing) if isinstance(image, Image.Image) else image
    box, size = box or preprocessing.box_in(*frame.shape[:2]), preprocessing.input_size
    small = resize(frame, size, interpolation or preprocessing.interpolation, box)
    return np.dstack([small] * len(preprocessing.mean)) if small.ndim == 2 else small
