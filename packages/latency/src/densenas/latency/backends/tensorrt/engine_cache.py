"""Built engines on disk, so that timing a graph again needs no build."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

from densenas.core.storage.writing import write_atomic

MAX_BYTES = 8 * 2**30
_DIGEST_BYTES = 32


def read_engine(path: Path) -> bytes | None:
    """None if it is missing or damaged: an engine holds native code, and is easily built again."""
    try:
        content = path.read_bytes()
        path.touch()
    except OSError:
        return None
    engine = content[_DIGEST_BYTES:]
    return engine if hashlib.sha256(engine).digest() == content[:_DIGEST_BYTES] else None


def keep_engine(path: Path, engine: bytes) -> None:
    """Makes room by removing the engines that have not been used for longest."""
    write_atomic(path, hashlib.sha256(engine).digest() + engine)
    with suppress(FileNotFoundError):  # Another card's process is making room too.
        files = [(file.stat(), file) for file in path.parent.glob("*.engine")]
        total = 0
        for status, file in sorted(files, key=lambda item: -item[0].st_mtime_ns):
            if (total := total + status.st_size) > MAX_BYTES:
                file.unlink()
