"""A state dict as people keep it, whose architecture is recognised from its tensors."""

import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.sources.model_header import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ModelHeader,
    Parent,
    Preprocessing,
)
from densenas.core.sources.pretrained.base import FAMILIES, SUPPORTED, Pretrained, reader_for
from densenas.core.sources.pretrained.layer_list import LayerList
from densenas.core.sources.pretrained.torchvision_names import timm_modules
from densenas.core.storage.tensor_headers import is_ours

_PICKLED = (".pth", ".pt", ".bin", ".pth.tar", ".ckpt")
_STEMS = ("conv_stem.weight", "features.0.0.weight", "conv1.weight")
_CLASSIFIERS = ("fc.", "classifier.", "head.")
# By name, since it needs torch.
_READ_STATE = "densenas.core.networks.state_dicts:read_state"
_SIDE_PX = 224


def is_checkpoint(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return path.is_file() and not is_ours(path)
    authors = path.with_name("net_config").exists() and path.suffix in (".pt", ".pth")
    return path.name.endswith(_PICKLED) and path.is_file() and not authors


def _unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without what stands before the names, such as `module.` or `_orig_mod.`."""
    prefixes = [name.removesuffix(stem) for stem in _STEMS for name in state if name.endswith(stem)]
    prefix = min(prefixes, key=len, default="")
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix)
    }


class Checkpoint(Pretrained):
    """It says nothing of its images, so it is taken to have ImageNet's size and normalisation."""

    def __init__(self, path: Path) -> None:
        self.name, norm_eps = str(path.resolve()), 1e-5
        state = _unwrapped(pkgutil.resolve_name(_READ_STATE)(path))
        if "features.0.0.weight" in state:
            names, norm_eps = timm_modules({name: list(t.shape) for name, t in state.items()})
            parts = ((*name.rpartition(".")[::2], tensor) for name, tensor in state.items())
            state = {f"{names.get(module, module)}.{own}": tensor for module, own, tensor in parts}
            if "conv_head.weight" in state:
                state["conv_head.weight"] = state["conv_head.weight"].flatten(1)[..., None, None]
        self._state = {n: t for n, t in state.items() if not n.startswith(_CLASSIFIERS)}
        stem = self._recognise(path)
        self._take_classifier({n: t for n, t in state.items() if n.startswith(_CLASSIFIERS)})
        self.architecture = self.layers.architecture(
            input_size=_SIDE_PX, channels=stem, norm_eps=norm_eps
        )

    def _recognise(self, path: Path) -> int:
        """Gives the channels of its input."""
        shapes = {name: list(tensor.shape) for name, tensor in self._state.items()}
        modules = {name.rpartition(".")[0] for name in shapes}
        for kind in (kind for family in FAMILIES for kind in family.KINDS):
            layers, read = (
                LayerList(self.name, shapes | {"fc.weight": [2], "classifier.weight": [2]}),
                reader_for(kind),
            )
            with suppress(DensenasError):
                assert read is not None
                read(layers)
                if modules <= {
                    name for sources in layers.sources for pair in sources.values() for name in pair
                }:
                    self.kind, self.layers = kind, layers
                    return layers.shape(f"{layers.sources[0]['conv'][0]}.weight")[1]
        raise DensenasError(
            f"{path} holds no architecture that can be read. {SUPPORTED} So are torchvision's of "
            "those names. Any other classifier can be a --teacher as an ONNX file."
        )

    def _take_classifier(self, found: Mapping[str, Any]) -> None:
        """Only one linear layer can be kept. In place of anything else, one that knows nothing."""
        width = (
            self.layers.architecture(input_size=_SIDE_PX, channels=3).segments[-1].input.channels
        )
        bias, weight = ([t for t in found.values() if t.dim() == n] for n in (1, 2))
        if not (
            len(weight) == 1
            and len(bias) <= 1
            and weight[0].shape[1] == width
            and len(weight[0]) > 1
        ):
            log.info("%s has no plain linear classifier, so only its features are used.", self.name)
            bias, weight = [], [next(iter(self._state.values())).new_zeros(2, width)]
        name = self.layers.sources[-1]["linear"][0]
        self._state |= {
            f"{name}.weight": weight[0],
            f"{name}.bias": bias[0] if bias else 0 * weight[0][:, 0],
        }
        self.layers.shapes = {name: list(tensor.shape) for name, tensor in self._state.items()}
        self.layers.tail["classes"] = len(weight[0])

    def tensors(self) -> Mapping[str, Any]:
        return self._state

    @property
    def header(self) -> ModelHeader:
        network = self.architecture
        mean, std = (values[: network.channels] for values in (IMAGENET_MEAN, IMAGENET_STD))
        return ModelHeader(
            architecture=network,
            class_names=tuple(map(str, range(network.classes))),
            preprocessing=Preprocessing(input_size=network.input_size, mean=mean, std=std),
            parent=Parent(name=self.name, revision=None, licence=None),
        )
