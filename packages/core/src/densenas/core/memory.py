"""Keeping freed memory in the process, since large arrays are slow to get from the system."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# Where glibc's own adjustment ends up. Once overridden, it cannot be switched on again.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_holders: list[None] = []


@contextmanager
def keeping_freed_memory() -> Iterator[bool]:
    """Gives whether it has any effect here."""
    if platform.libc_ver()[0] != "glibc":
        yield False
        return
    libc = ctypes.CDLL(None)
    _holders.append(None)
    for option, value in _KEEPING.items():
        libc.mallopt(option, value)
    try:
        yield True
    finally:
        _holders.pop()
        if not _holders:
            for option, value in _USUAL.items():
                libc.mallopt(option, value)
            libc.malloc_trim(0)
