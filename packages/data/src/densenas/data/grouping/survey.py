"""One look at every image: its size, its range of values, and thumbnails to compare it by."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from densenas.core.errors import DensenasError
from densenas.core.progress import Progress
from densenas.core.storage.files import cache_folder
from densenas.core.storage.writing import write_atomic
from densenas.data.files.depth import STORED_RANGE, range_for
from densenas.data.files.image_files import STORED_SIZE, UnreadableImageError
from densenas.data.files.stores import DIGEST, Digests, Indices, Store

_SIDE_PX, _DECODED_PX = 8, 96
_TEXTURE_PX, _BORDER_PX, _BLUR_PX = 24, 2, 2.5
# Less relative contrast than this is the rounding of a flat picture.
_LEAST_CONTRAST = 0.01
# `size` is the width and the height, and is zero for an unreadable image.
ROW = np.dtype(
    [
        ("digest", DIGEST),
        ("size", np.int32, 2),
        ("grey", bool),
        ("range", np.float32, 2),
        ("thumbnail", np.uint8, 3 * _SIDE_PX**2),
        ("texture", np.int8, (_TEXTURE_PX - 2 * _BORDER_PX) ** 2),
    ]
)
Survey = NDArray[Any]
_CHUNK_IMAGES = 64
_WORTH_KEEPING_S = 2.0


def _texture(image: Image.Image) -> NDArray[np.int8] | int:
    """The detail of a thumbnail. It is taken of the logarithm, so an exposure cancels."""
    small = image.convert("L").resize((_TEXTURE_PX, _TEXTURE_PX), Image.Resampling.BILINEAR)
    levels, inner = np.log(np.asarray(small, np.float32) + 4), slice(_BORDER_PX, -_BORDER_PX)
    detail = (levels - gaussian_filter(levels, _BLUR_PX))[inner, inner].ravel()
    detail -= detail.mean()
    if (contrast := np.abs(detail).max()) < _LEAST_CONTRAST:
        return 0
    texture: NDArray[np.int8] = (127 * detail / contrast).round().astype(np.int8)
    return texture


def _look(store: Store, index: int) -> tuple[Any, ...]:
    try:
        image = store.open(index, _DECODED_PX)
        stored = image.info.get(STORED_RANGE, (np.nan, np.nan))
        if STORED_RANGE in image.info:
            image = store.open(index, _DECODED_PX, range_for(np.array([stored], np.float32)))
    except UnreadableImageError:
        return b"", (0, 0), False, (np.nan, np.nan), 0, 0
    small = image.resize((_SIDE_PX, _SIDE_PX), Image.Resampling.BILINEAR).convert("RGB")
    size = image.info.get(STORED_SIZE, image.size)
    thumbnail = np.frombuffer(small.tobytes(), np.uint8)
    return b"", size, image.mode == "L", stored, thumbnail, _texture(image)


def survey(store: Store, indices: Indices, digests: Digests) -> Survey:
    """A row for each image. Slow work is kept in the cache, by content, for the next command."""
    rows, began_s = np.zeros(len(indices), ROW), time.monotonic()
    path = cache_folder() / "surveys" / f"{min(digests.tolist(), default=b'').hex()}-3.npy"
    with suppress(OSError, ValueError, EOFError):
        known = np.load(path)
        rows = known[np.searchsorted(known["digest"], digests).clip(max=len(known) - 1)]
    due = np.flatnonzero((rows["digest"] != digests) | (rows["size"][:, 0] == 0))
    chunks = np.array_split(due, 1 + len(due) // _CHUNK_IMAGES)
    with (
        ThreadPoolExecutor(4 if store.encoded else 1) as pool,
        Progress("Looking at the images", len(due), "images") as bar,
    ):
        found = pool.map(lambda chunk: [_look(store, index) for index in indices[chunk]], chunks)
        for chunk, part in zip(chunks, found, strict=True):
            rows[chunk] = np.array(part, ROW)
            bar.update(len(chunk))
    rows["digest"] = digests
    if store.encoded and time.monotonic() - began_s > _WORTH_KEEPING_S:
        np.save(buffer := io.BytesIO(), rows[np.argsort(digests)])
        with suppress(DensenasError):  # A cache that cannot be written only costs time.
            write_atomic(path, buffer.getvalue())
    return rows
