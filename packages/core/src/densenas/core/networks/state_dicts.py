"""Reading the tensors of a checkpoint, without running anything in it."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from densenas.core.errors import DensenasError

# Training scripts keep scores, statistics and class names in numpy's types.
_NUMPY: dict[str, Any] = {
    f"numpy.{core}.multiarray.{build.__name__}": build
    for core in ("core", "_core")
    for build in (np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0])
    if callable(build)
} | {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}
_DTYPES = [type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8", "u1", "u4", "?", "U")]
# Files from before torch 1.6 cannot be asked what they need.
_USUAL = ("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath")
_DEPTH = 5
_MOST_FACT_VALUES = 4


class _StandIn:
    """Whatever else a pickle asks for, such as a path or settings, becomes a plain dictionary."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _entries(stored: object, name: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Everything in it, with the keys that lead there joined by dots."""
    yield name, stored
    if isinstance(stored, Mapping) and depth:
        settings = {k: v for k, v in getattr(stored, "__dict__", {}).items() if k[:1] != "_"}
        for key, inner in {**settings, **stored}.items():
            yield from _entries(inner, f"{name}.{key}".lstrip("."), depth - 1)


def _load(path: Path) -> object:
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            # It forgets the order of layers, so their numbers must give it.
            names = sorted(file.keys(), key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(9), n))
            return {**(file.metadata() or {}), **{name: file.get_tensor(name) for name in names}}
    ask = torch.serialization.get_unsafe_globals_in_checkpoint
    wanted = dict.fromkeys(ask(path) if zipfile.is_zipfile(path) else _USUAL, _StandIn) | _NUMPY
    allowed: list[Any] = [*_DTYPES, *((build, name) for name, build in wanted.items())]
    with torch.serialization.safe_globals(allowed):
        stored = torch.load(path, "cpu", weights_only=True)
    if _StandIn in wanted.values() and not any(n.endswith("weight") for n, _ in _entries(stored)):
        raise pickle.UnpicklingError("The weights are inside a GLOBAL.")
    return stored


def read_state(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The file's tensors, and all else that it says, as plain values."""
    try:
        entries = dict(_entries(_load(path)))
    except Exception as error:  # A damaged pickle fails in any way.
        is_refused = isinstance(error, pickle.UnpicklingError | TypeError)
        if (is_refused and zipfile.is_zipfile(path)) or re.search("GLOBAL|TorchScript", str(error)):
            raise DensenasError(
                f"{path} holds a pickled module or other objects, and loading those runs code. "
                'Save the weights alone, with `torch.save(model.state_dict(), "weights.pth")`.'
            ) from None
        raise DensenasError(
            f"{path} is truncated, damaged or no checkpoint. Save it again."
        ) from None
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    return tensors, {
        name: value.tolist() if isinstance(value, Tensor | np.ndarray) else value
        for name, value in entries.items()
        if name not in tensors or value.numel() <= _MOST_FACT_VALUES
    }
