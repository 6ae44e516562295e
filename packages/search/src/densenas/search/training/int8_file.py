"""The INT8 network that a run keeps."""

import hashlib
from pathlib import Path
from typing import ClassVar

from densenas.core.graphs.quantization import Int8Form, Range
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.model import Model
from densenas.core.networks.tensor_files import load_tensors, tensor_bytes
from densenas.core.storage.documents import Document
from densenas.core.storage.writing import write_atomic


class Int8Header(Document):
    FORMAT: ClassVar[str] = "densenas-int8"

    model_sha256: str
    ranges: dict[str, Range]
    floats: tuple[int, ...]


def _sha256(model: Model) -> str:
    return hashlib.sha256(model.to_bytes()).hexdigest()


def load_int8(path: Path, model: Model, form: Int8Form) -> Int8Network | None:
    """None if the file was made from another model."""
    header, tensors = load_tensors(path, Int8Header)
    if header.model_sha256 != _sha256(model):
        return None
    network = Int8Network(model.architecture, model.network, form)
    network.load_state_dict(tensors)
    network.ranges, network.floats = header.ranges, frozenset(header.floats)
    return network


def save_int8(path: Path, model: Model, network: Int8Network) -> None:
    header = Int8Header(
        model_sha256=_sha256(model), ranges=network.ranges, floats=sorted(network.floats)
    )
    write_atomic(path, tensor_bytes(header, network.state_dict()))
