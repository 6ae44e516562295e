"""Decoded images, kept for the next epoch: in memory up to a bound, and then on disk."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO

import numpy as np

from densenas.core.storage.cache import cache_folder
from densenas.search.data.stores import Pixels

MEMORY_BYTES = 2**30
DISK_BYTES = 32 * 2**30


def disk_room_bytes() -> int:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return min(DISK_BYTES, shutil.disk_usage(cache_folder()).free // 2)
    except OSError:
        return 0


class ImageCache:
    """Threads may share it. What does not fit is not kept. Each of `sharers` gets its part."""

    def __init__(self, sharers: int) -> None:
        self._memory_left, self._disk_left = MEMORY_BYTES // sharers, disk_room_bytes() // sharers
        self.capacity_bytes = self._memory_left + self._disk_left
        self._in_memory: dict[int, Pixels] = {}
        self._on_disk: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def get(self, index: int) -> Pixels | None:
        with self._lock:
            if self._file is None or index not in self._on_disk:
                return self._in_memory.get(index)
            offset, shape = self._on_disk[index]
            self._file.seek(offset)
            return np.frombuffer(self._file.read(math.prod(shape)), np.uint8).reshape(shape)

    def put(self, index: int, pixels: Pixels) -> None:
        with self._lock:
            if pixels.nbytes <= self._memory_left:
                self._memory_left -= pixels.nbytes
                self._in_memory[index] = pixels
            elif pixels.nbytes <= self._disk_left:
                self._disk_left -= pixels.nbytes
                with suppress(OSError):  # A full disk only costs time.
                    self._spill(index, pixels)

    def _spill(self, index: int, pixels: Pixels) -> None:
        if self._file is None:
            # It has no name, so even a process that is killed leaves nothing behind.
            self._file = tempfile.TemporaryFile(buffering=0, dir=cache_folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        if self._file.write(pixels.tobytes()) == pixels.nbytes:
            self._on_disk[index] = offset, pixels.shape
