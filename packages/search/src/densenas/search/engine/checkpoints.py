"""The stored state of an unfinished search or training."""

import io
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from densenas.core.errors import DensenasError
from densenas.core.storage.documents import check_format
from densenas.core.storage.writing import write_atomic

_FORMAT, _VERSION = "densenas-checkpoint", 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile
        stored = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, zipfile.BadZipFile):
        raise DensenasError(
            f"{path} is truncated or damaged. Restore it, or start again with --force."
        ) from None
    return check_format(stored, _FORMAT, _VERSION, str(path))


def save_checkpoint(path: Path, state: dict[str, Any]) -> float:
    """Gives the seconds that it took."""
    began_s, buffer = time.perf_counter(), io.BytesIO()
    torch.save({"format": _FORMAT, "version": _VERSION, **state}, buffer)
    write_atomic(path, buffer.getvalue())
    return time.perf_counter() - began_s
