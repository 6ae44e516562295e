"""Safetensors files with a versioned header and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.storage.records import Document
from densenas.core.storage.tensor_headers import HEADER_KEY, D, opened
from densenas.core.storage.writing import StrPath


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
    return safetensors.torch.save(plain, {HEADER_KEY: json.dumps(values)})


def load_tensors(path: StrPath, kind: type[D]) -> tuple[D, dict[str, Tensor]]:
    with opened(path, "pt") as (stored, values, checksum):
        header, names = kind.from_dict(values, str(path)), stored.keys()
        tensors = {name: stored.get_tensor(name) for name in names}
    if checksum and checksum != _checksum(values, tensors):
        raise DensenasError(
            f"{path} is damaged: its content does not match its checksum. Restore it from a copy, "
            "or make it again with --force."
        )
    return header, tensors
