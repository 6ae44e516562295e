"""Writing a file whole or not at all. A device runs this too, perhaps on Python 3.8."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Union

from densenas.core.errors import DensenasError

StrPath = Union[str, "os.PathLike[str]"]


def write_atomic(path: StrPath, content: bytes) -> None:
    """Replace `path` in one step, so that a failure leaves the old file whole."""
    target = Path(path)
    scratch = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise DensenasError(
            f"Cannot write {target}: {error.strerror}. Free some space or choose another path."
        ) from None


def write_new(path: StrPath, content: bytes, force: bool) -> None:
    """Write `path`, unless that would lose something else that it holds."""
    if not force and Path(path).is_file() and Path(path).read_bytes() != content:
        raise DensenasError(f"{path} exists. Choose another path, or use --force.")
    write_atomic(path, content)
