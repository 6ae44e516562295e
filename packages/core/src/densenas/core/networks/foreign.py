"""Models from the weights that others have published: timm's, and the DenseNAS authors'."""

import pickle
from pathlib import Path
from typing import Any

import torch

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.modules import build_network
from densenas.core.sources.model_header import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from densenas.core.sources.pretrained.base import Pretrained
from densenas.core.spaces.architecture import Architecture


def read_weights(path: Path, architecture: Architecture) -> Model:
    """Their state dict lists its tensors in running order, as ours does, under other names."""
    try:
        stored = torch.load(path, "cpu", weights_only=True)
        theirs = [(k, v) for k, v in stored.items() if not k.endswith("num_batches_tracked")]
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
    ours = [
        (k, v) for k, v in network.state_dict().items() if not k.endswith("num_batches_tracked")
    ]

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
    tensors = network.state_dict().items()
    own = {found.their_name(k): v for k, v in tensors if "num_batches_tracked" not in k}
    found.check_tensors({name: list(tensor.shape) for name, tensor in own.items()})
    stored = found.tensors()
    for name, tensor in own.items():
        tensor.copy_(stored[name])
    return Model.of(found.header, network)
