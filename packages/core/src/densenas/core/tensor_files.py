"""Safetensors files with a versioned header and a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from pydantic_core import to_json
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.files import Document, StrPath, short_hash

# One key only: safetensors writes several in any order, and equal models must be equal files.
_HEADER_KEY = "densenas"
D = TypeVar("D", bound=Document)


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tensor_bytes(header: Document, tensors: Mapping[str, Tensor], checksum: bool = True) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    values = header.to_dict()
    if checksum:
        values["sha256"] = _checksum(values, plain)
    return safetensors.torch.save(plain, {_HEADER_KEY: json.dumps(values)})


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[Any, Any, str | None]]:
    """The file, its header, and its checksum, which the first release did not store."""
    try:
        with safetensors.safe_open(path, "pt") as stored:
            values = json.loads((stored.metadata() or {}).get(_HEADER_KEY, "null"))
            yield stored, values, values.pop("sha256", None) if isinstance(values, dict) else None
    except (OSError, ValueError, RecursionError, safetensors.SafetensorError) as error:
        raise DensenasError(
            f"{path} is missing, truncated or not a safetensors file ({error}). "
            "Restore it, or make it again."
        ) from None


def load_header(path: StrPath, kind: type[D]) -> D:
    """Quick, since the tensors are neither read nor checked."""
    with _opened(path) as (_, values, _):
        return kind.from_dict(values, str(path))


def stored_identity(path: StrPath) -> str:
    """A hash of the header and the checksum as they were stored, whichever release reads them."""
    with _opened(path) as (_, values, checksum):
        fields = {key: value for key, value in values.items() if key not in ("format", "version")}
        return short_hash(to_json(fields).decode() + (checksum or ""))


def load_tensors(path: StrPath, kind: type[D]) -> tuple[D, dict[str, Tensor]]:
    with _opened(path) as (stored, values, checksum):
        header, names = kind.from_dict(values, str(path)), stored.keys()
        tensors = {name: stored.get_tensor(name) for name in names}
    if checksum and checksum != _checksum(values, tensors):
        raise DensenasError(
            f"{path} is damaged: its content does not match its checksum. Restore it from a copy, "
            "or make it again with --force."
        )
    return header, tensors
