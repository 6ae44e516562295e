"""What a network that is derived from a pretrained space takes with it."""

from dataclasses import replace

from torch import nn

from densenas.core.arch import Architecture
from densenas.core.model import Model
from densenas.core.run import RunFolder


def tuned_parent(run: RunFolder) -> Model:
    return Model.load(RunFolder(run.teacher).model)


def inherited_model(run: RunFolder, architecture: Architecture, network: nn.Sequential) -> Model:
    """With the classes, preprocessing and record of the fine-tuned parent that it is a part of."""
    whole = tuned_parent(run).at_size(architecture.input_size)
    sized = architecture.replace(classes=len(whole.class_names))
    return replace(whole, architecture=sized, network=network)
