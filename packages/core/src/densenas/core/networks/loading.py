"""The trained weights of whatever a name or a path means."""

import torch

from densenas.core.errors import DensenasError
from densenas.core.networks.foreign import pretrained_model, read_weights
from densenas.core.networks.model import Model
from densenas.core.sources.finding import Source, find_source
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.writing import StrPath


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
    if not (model.at_size(size) if found.resized else model).architecture.same_body(
        found.architecture
    ):
        raise DensenasError(
            f"{path} was trained for another architecture than the arch.json beside it. Train "
            "again with `search train --force`, or name the model file itself."
        )
    return model.at_size(size)


def load_model(source: StrPath | Architecture, input_size: InputSize = None) -> Model:
    """Load a trained network.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        input_size: One side, or (height, width), in place of the network's own.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        DensenasError: There are no trained weights, or they are damaged.
    """
    if model := model_of(find_source(source).at_size(input_size)):
        return model
    raise DensenasError(f"{source} has no trained weights. Run `search train` on it first.")


def answering(model: Model) -> Model:
    """A checkpoint may have been given a classifier of zeros, which is only good for training."""
    if (
        model.parent
        and not model.trained_on
        and not any(map(torch.any, model.network[-1].parameters()))
    ):
        raise DensenasError(
            f"{model.parent.name} has no classifier, or one that is more than a linear layer, so "
            "it cannot be used as it is. Fine-tune it with `search train`, and use that run."
        )
    return model
