"""Reading text files, keeping a second process from a file, and the cache folder."""

import hashlib
import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from densenas.core.errors import DensenasError
from densenas.core.storage.writing import StrPath

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: StrPath, max_bytes: int = MAX_TEXT_BYTES) -> str:
    try:
        if Path(path).stat().st_size > max_bytes:
            raise DensenasError(f"{path} is over the limit of {max_bytes >> 20} MB.")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DensenasError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise DensenasError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: StrPath, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    try:
        return json.loads(read_text(path, max_bytes))
    except (ValueError, RecursionError) as error:
        raise DensenasError(
            f"{path} is truncated or is not JSON ({error}). Restore it, or make it again."
        ) from None


def read_toml(path: StrPath) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise DensenasError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, and a Windows path "
            "single ones."
        ) from None
    except RecursionError:
        raise DensenasError(f"{path} is nested too deeply. Check its brackets.") from None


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


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def cache_folder() -> Path:
    """The system's usual place, unless an earlier release has made one."""
    if chosen := os.environ.get("DENSENAS_CACHE"):
        return Path(chosen)
    earlier = Path.home() / ".cache" / "densenas"
    return earlier if earlier.is_dir() else platformdirs.user_cache_path("densenas", False)
