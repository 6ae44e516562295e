"""Text files and sheets, keeping a second process from a file, and the cache folder."""

import hashlib
import io
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from csv import QUOTE_NONNUMERIC, writer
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


def _as_text(cell: str) -> str:
    """A spreadsheet takes a cell for a formula if it begins with one of these."""
    return (
        f"'{cell}" if re.match(r"[\t\r\n]|\s*[-+=@]", unicodedata.normalize("NFKC", cell)) else cell
    )


def as_written(cell: str) -> str:
    """The text that `as_csv` was given for that cell."""
    return cell[1:] if _as_text(cell[1:]) == cell else cell


def as_csv(rows: Iterable[Iterable[str | float]]) -> bytes:
    text = io.StringIO()
    # Quoted, or a spreadsheet that expects semicolons would start a new cell inside a name.
    sheet = writer(text, quoting=QUOTE_NONNUMERIC)
    sheet.writerows([_as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", "replace")
