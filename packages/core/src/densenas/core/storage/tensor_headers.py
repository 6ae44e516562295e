"""The versioned header and the checksum of a safetensors file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import safetensors
from pydantic_core import to_json

from densenas.core.errors import DensenasError
from densenas.core.storage.files import short_hash
from densenas.core.storage.records import Document
from densenas.core.storage.writing import StrPath

# One key only: safetensors writes several in any order, and equal models must be equal files.
HEADER_KEY = "densenas"
D = TypeVar("D", bound=Document)


@contextmanager
def opened(path: StrPath, framework: str = "np") -> Iterator[tuple[Any, Any, str | None]]:
    """The file, its header, and its checksum, which the first release did not store."""
    try:
        with safetensors.safe_open(path, framework) as stored:
            values = json.loads((stored.metadata() or {}).get(HEADER_KEY, "null"))
            yield stored, values, values.pop("sha256", None) if isinstance(values, dict) else None
    except (OSError, ValueError, RecursionError, safetensors.SafetensorError) as error:
        raise DensenasError(
            f"{path} is missing, truncated or not a safetensors file ({error}). "
            "Restore it, or make it again."
        ) from None


def load_header(path: StrPath, kind: type[D]) -> D:
    """Quick, since the tensors are neither read nor checked."""
    with opened(path) as (_, values, _):
        return kind.from_dict(values, str(path))


def stored_identity(path: StrPath) -> str:
    """A hash of the header and the checksum as they were stored, whichever release reads them."""
    with opened(path) as (_, values, checksum):
        fields = {key: value for key, value in values.items() if key not in ("format", "version")}
        return short_hash(to_json(fields).decode() + (checksum or ""))


def is_ours(path: StrPath) -> bool:
    """A damaged file counts as ours, so that loading it names the damage."""
    try:
        with opened(path) as (_, values, _):
            return values is not None
    except DensenasError:
        return True
