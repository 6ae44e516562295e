"""The interface of someone else's weights, read as one of our architectures."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader
from densenas.core.sources.pretrained import efficientnet, mobilenet_v3, mobilenet_v4, resnet
from densenas.core.sources.pretrained.hub import EXAMPLE
from densenas.core.sources.pretrained.layer_list import LayerList
from densenas.core.spaces.architecture import Architecture

# Each has the pattern of its NAMES, one name for each of its KINDS of layout, and `read`.
FAMILIES = mobilenet_v3, mobilenet_v4, efficientnet, resnet
SUPPORTED = (
    "These of timm's networks are supported, without the prefix tf_: mobilenetv3_small and _large, "
    "mobilenetv4_conv, mobilenetv2, efficientnet_b0 to _b5, efficientnet_lite, and resnet18, 34, "
    f"50, 101 and 152. One is {EXAMPLE}."
)


def reader_for(kind: str) -> Callable[[LayerList], None] | None:
    """`kind` is timm's name of an architecture."""
    known = [(m, family) for family in FAMILIES if (m := re.fullmatch(family.NAMES, kind))]
    return (lambda layers: known[0][1].read(known[0][0], layers)) if known else None


class Pretrained(ABC):
    """The architecture comes from the tensors' shapes. Tensors go by timm's names."""

    name: str
    kind: str
    layers: LayerList
    architecture: Architecture
    class_names: tuple[str, ...]
    # Which weights were taken, if the file holds several sets.
    copy: str | None = None
    # The fields of a `ModelFile` that neither the file nor its user has stated.
    assumed: frozenset[str] = frozenset()
    # The tensors, by module, of a head that the architecture cannot hold.
    own_head: Mapping[str, Mapping[str, Any]] | None = None

    @property
    @abstractmethod
    def header(self) -> ModelHeader: ...

    @abstractmethod
    def tensors(self) -> Mapping[str, Any]:
        """As torch holds them."""

    def their_name(self, ours: str) -> str:
        """Ours are LAYER.NODE.conv.weight, LAYER.NODE.norm.bias or LAYER.linear.weight."""
        layer, node, *part, tensor = ours.split(".")
        conv, norm = self.layers.sources[int(layer)][node]
        return f"{norm if part == ['norm'] else conv}.{tensor}"

    def check_tensors(self, shapes: Mapping[str, list[int]]) -> None:
        """These must be all that the file has. They go by their names there."""
        layers = self.layers
        odd = [name for name, shape in shapes.items() if layers.shape(name) != shape]
        odd += [n for n in layers.shapes if n not in shapes and "num_batches_tracked" not in n]
        if odd:
            raise DensenasError(
                f"{layers.name} has a tensor that does not fit a {self.kind}: '{odd[0]}'. Check "
                "that any config.json belongs to these weights."
            )
