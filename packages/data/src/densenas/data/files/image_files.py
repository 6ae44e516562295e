"""From an image file to the pixels that a network sees."""

import base64
import io
import warnings
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from densenas.core.errors import DensenasError
from densenas.core.resize import resize
from densenas.core.sources.model_header import Box, Preprocessing
from densenas.data.files.depth import (
    FULL_16_BITS,
    OFF_SCALE,
    STORED_RANGE,
    STRIP_ROWS,
    PixelRange,
    deep_values,
    to_8_bits,
)

MAX_PIXELS = 160_000_000
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
INSTALL_HEIC = "Reading HEIC needs the [heic] extra: run `pip install pi-heif`."
_ODD_TIFF = "it is damaged, or is a TIFF of 64-bit floats, of colour floats or of many bands"
# The key in an image's `info` for its upright width and height before any reduction.
STORED_SIZE = "densenas-stored-size"
_NAME = "densenas-name"
_ORIENTATION = 0x0112


class UnreadableImageError(DensenasError):
    """One image cannot be decoded."""


class OffScaleError(UnreadableImageError):
    """One image's values lie far outside the range that a model takes."""


@cache
def reads_heic() -> bool:
    if found := find_spec("pi_heif"):
        import_module("pi_heif").register_heif_opener()
    return found is not None


def stored_layout(path: Path) -> tuple[tuple[int, int], int] | None:
    """A file's width and height as its pixels are stored, and its EXIF orientation."""
    reads_heic()
    try:
        quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with quiet, Image.open(path) as image:
            turn = image.getexif().get(_ORIENTATION, 1)
            turn = turn if turn in range(1, 9) else 1
            # Pillow gives a TIFF's size upright.
            width, height = image.size[:: -1 if image.format == "TIFF" and turn > 4 else 1]
            return (width, height), turn
    except Exception:  # `decode` says why.
        return None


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
        # Given a path, Pillow maps a plain TIFF into memory, and then garbles one that is turned.
        stream = file.open("rb") if isinstance(file, Path) else nullcontext(file)
        with quiet, stream as opened, Image.open(opened) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            size = image.size
            if at_least_px:
                # A JPEG decodes several times faster at a half, a quarter or an eighth.
                image.draft(None, (at_least_px, at_least_px))
            found = plain(image, pixel_range, opened)
            found.getexif()[_ORIENTATION] = turn = image.getexif().get(_ORIENTATION, 1)
            ImageOps.exif_transpose(found, in_place=True)
            is_sideways = turn in (5, 6, 7, 8) and image.format != "TIFF"  # Its size is upright.
            found.info |= {STORED_SIZE: size[::-1] if is_sideways else size, _NAME: name}
            return found
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UnreadableImageError(f"{name} is over the limit of {limit}. Shrink it.") from None
    except Exception as error:  # Each decoder fails on a damaged file in ways of its own.
        if isinstance(error, MemoryError) or str(error).startswith("out of memory"):
            # The file is sound, so leaving it out would make a result depend on the machine.
            raise DensenasError(
                f"There is not enough memory to decode {name}. Free some, or shrink the image."
            ) from None
        is_tiff = name.lower().endswith((".tif", ".tiff"))
        likely = _ODD_TIFF if is_tiff else "it is damaged, or not an image"
        cause = getattr(error, "strerror", None) or likely
        raise UnreadableImageError(f"Cannot read {name}: {cause}. Replace or remove it.") from None


def plain(
    image: Image.Image, pixel_range: PixelRange | None = None, file: IO[bytes] | None = None
) -> Image.Image:
    """8-bit grey or RGB, with anything transparent laid on white."""
    if (values := deep_values(image, file)) is not None:
        image = to_8_bits(values, pixel_range)
        del values
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image.convert(mode)
    found = Image.new(mode, image.size)
    found.info = {key: image.info[key] for key in (STORED_RANGE, OFF_SCALE) if key in image.info}
    for top in range(0, image.height, STRIP_ROWS):
        strip = image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height)))
        white = Image.new("RGBA", strip.size, "white")
        found.paste(Image.alpha_composite(white, strip.convert("RGBA")).convert(mode), (0, top))
    return found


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
    is_deep = image.dtype == np.uint16
    return plain(to_8_bits(image, pixel_range) if is_deep else Image.fromarray(image))


def as_frame(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """As the model's camera would give it. A grey image keeps its one channel until it is small."""
    if image.info.get(OFF_SCALE):
        ranges = image.info[STORED_RANGE], preprocessing.pixel_range or FULL_16_BITS
        held, taken = (f"{low:g} to {high:g}" for low, high in ranges)
        raise OffScaleError(
            f"{image.info.get(_NAME, 'An image')} has values from {held}, but the model takes "
            f"{taken} as black to white. Scale the image to that, or train with --pixel-range "
            "LO:HI for such images."
        )
    return np.asarray(image.convert("L") if preprocessing.frame_channels == 1 else image)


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


def as_jpeg(image: Image.Image) -> str:
    """In Base64, for a page."""
    image.info = {}  # A photo's comment may be private, and may be large.
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
