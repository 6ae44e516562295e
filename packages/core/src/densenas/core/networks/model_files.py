"""The trained weights of whatever a name or a path means, and writing them in another format."""

import pickle
from pathlib import Path
from typing import Any

import torch

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.modules import build_network, head_of
from densenas.core.sources.model_header import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from densenas.core.sources.net_config import net_config_text
from densenas.core.sources.pretrained.base import Pretrained
from densenas.core.sources.resolve import Source, find_source, load_architecture
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.writing import StrPath, write_new


def _weights_in(state: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(k, v) for k, v in state.items() if not k.endswith("num_batches_tracked")]


def read_weights(path: Path, architecture: Architecture) -> Model:
    """Their state dict lists its tensors in running order, as ours does, under other names."""
    try:
        theirs = _weights_in(torch.load(path, "cpu", weights_only=True))
        classes = len(theirs[-1][1])
    except (
        OSError,
        RuntimeError,
        EOFError,
        pickle.UnpicklingError,
        LookupError,
        AttributeError,
        TypeError,
    ):
        raise DensenasError(
            f"{path} is missing, damaged, or more than a plain state dict. Fetch it again."
        ) from None
    architecture = architecture.replace(classes=classes)
    network = build_network(architecture).eval()
    ours = _weights_in(network.state_dict())

    def shapes(items: list[tuple[str, Any]]) -> list[tuple[str, object]]:
        return [(name.rpartition(".")[2], getattr(value, "shape", None)) for name, value in items]

    if shapes(theirs) != shapes(ours):
        raise DensenasError(f"{path} does not fit the net_config beside it. Fetch both again.")
    for (_, own), (_, values) in zip(ours, theirs, strict=True):
        own.copy_(values)
    preprocessing = Preprocessing(
        input_size=architecture.input_size,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        crop_fraction=224 / 256,
    )
    return Model(architecture, tuple(map(str, range(classes))), preprocessing, network)


def pretrained_model(found: Pretrained) -> Model:
    if found.copy:
        log.info("%s holds several sets of weights. The %s are taken.", found.name, found.copy)
    with torch.random.fork_rng(devices=[]):
        network = build_network(found.architecture).eval()
    own = {found.their_name(name): tensor for name, tensor in _weights_in(network.state_dict())}
    found.check_tensors({name: list(tensor.shape) for name, tensor in own.items()})
    stored = found.tensors()
    for name, tensor in own.items():
        tensor.copy_(stored[name])
    return Model.of(found.header, network)


def model_of(found: Source) -> Model | None:
    """None if it is only an architecture."""
    size, path = found.architecture.input_size, found.model_path
    if found.pretrained:
        return pretrained_model(found.pretrained).at_size(size)
    if path is None:
        return None
    if path.suffix != ".safetensors":
        return read_weights(path, found.architecture)
    model = Model.load(path)
    trained = (model.at_size(size) if found.resized else model).architecture
    if not trained.same_body(found.architecture):
        raise DensenasError(
            f"{path} was trained for another architecture than the arch.json beside it. Train "
            "again with `search train --force`, or name the model file itself."
        )
    return model.at_size(size)


def load_model(source: StrPath | Architecture, input_size: InputSize = None) -> Model:
    """Load a trained network, on the CPU and in evaluation mode.

    The arguments are those of `load_architecture`. Raises `DensenasError` if there are no trained
    weights, or they are damaged.
    """
    if model := model_of(find_source(source).at_size(input_size)):
        return model
    raise DensenasError(f"{source} has no trained weights. Run `search train` on it first.")


def answering(model: Model) -> Model:
    """A checkpoint may have been given a classifier of zeros, which is only good for training."""
    head = head_of(model.network)
    if model.parent and not model.trained_on and not any(map(torch.any, head.parameters())):
        raise DensenasError(
            f"{model.parent.name} has no classifier, or one that is more than a linear layer, so "
            "it cannot be used as it is. Fine-tune it with `search train`, and use that run."
        )
    return model


def convert(source: StrPath | Architecture, out: StrPath, *, force: bool = False) -> None:
    """Write `out`: a `.json` architecture, a `.safetensors` model, or else a `net_config`.

    `source` is whatever `load_architecture` takes. Raises `DensenasError` if the format cannot hold
    this network, or if `out` holds something else and `force` is not set.
    """
    suffix = Path(out).suffix
    if suffix == ".safetensors":
        content = load_model(source).to_bytes()
    elif suffix == ".json":
        content = load_architecture(source).to_bytes()
    else:
        content = net_config_text(load_architecture(source)).encode()
    write_new(out, content, force)
