"""Keeping two processes from writing one file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from densenas.core.errors import DensenasError


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the right to write `path`. The system releases it if the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise DensenasError(
            f"Another process is writing {path}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
