"""Arrays in compressed files, which may hold far more than their size suggests."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.storage.files import cache_folder
from densenas.data.files.stores import Pixels

# Images do not compress this well, so a file that does is damaged or is not meant to be read.
_MOST_EXPANSION = 200
_MOST_IMAGES = 20_000_000
# Anything larger is unpacked to the disk.
IN_MEMORY_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**22


def check_size(path: Path, held_bytes: int, images: int = 0) -> None:
    if held_bytes > max(IN_MEMORY_BYTES, _MOST_EXPANSION * path.stat().st_size):
        raise DensenasError(
            f"{path} would unpack to {held_bytes >> 20:,} MB, over the limit of {_MOST_EXPANSION} "
            "times its size. If it really holds images, save it without compression."
        )
    if images > _MOST_IMAGES:
        raise DensenasError(f"{path} is over the limit of {_MOST_IMAGES:,} images. Use a part.")


def scratch_file() -> IO[bytes]:
    """It has no name, so even a process that is killed leaves nothing behind."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder())


def unpacked(parts: Sequence[tuple[IO[bytes], int]]) -> Pixels:
    """That many bytes of each stream, end to end. Raises `EOFError` if one holds another number."""
    large = sum(count for _, count in parts) > IN_MEMORY_BYTES
    with scratch_file() if large else io.BytesIO() as out:
        for stream, count in parts:
            while count and (chunk := stream.read(min(count, _CHUNK_BYTES))):
                count -= out.write(chunk)
            if count or stream.read(1):
                raise EOFError("its length is not the stated one")
        out.flush()
        if isinstance(out, io.BytesIO):
            return np.frombuffer(out.getvalue(), np.uint8)
        return np.memmap(out, np.uint8, "r")
