"""Reading the tensors of a checkpoint, without running anything in it."""

import argparse
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from densenas.core.errors import DensenasError

# What training scripts keep beside the weights: their arguments, and their best score.
_SCALAR = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [
    *(argparse.Namespace, np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8"))),
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def _tensor_dicts(stored: object, depth: int = 3) -> Iterator[dict[str, Tensor]]:
    if isinstance(stored, Mapping) and depth:
        yield {k: v for k, v in stored.items() if isinstance(k, str) and isinstance(v, Tensor)}
        for inner in stored.values():
            yield from _tensor_dicts(inner, depth - 1)


def read_state(path: Path) -> dict[str, Tensor]:
    """The largest set of named tensors in the file, wherever it is wrapped."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            return max(
                _tensor_dicts(torch.load(path, "cpu", weights_only=True)), key=len, default={}
            )
    except Exception as error:  # A damaged pickle fails in any way.
        is_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        if is_code or "TorchScript" in str(error):
            raise DensenasError(
                f"{path} holds a pickled module or other objects, and loading those runs code. "
                'Save the weights alone, with `torch.save(model.state_dict(), "weights.pth")`.'
            ) from None
        raise DensenasError(
            f"{path} is truncated, damaged or no checkpoint. Save it again."
        ) from None
