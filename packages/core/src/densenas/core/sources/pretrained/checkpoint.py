"""A state dict as people keep it, whose architecture is recognised from its tensors."""

import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import IMAGENET_MEAN, IMAGENET_STD, ModelHeader, Parent
from densenas.core.sources.pretrained.base import FAMILIES, SUPPORTED, Pretrained, reader_for
from densenas.core.sources.pretrained.description import description_of
from densenas.core.sources.pretrained.layer_list import LayerList, MissingTensorError
from densenas.core.sources.pretrained.torchvision_names import timm_modules
from densenas.core.storage.tensor_headers import is_ours

_NUMBERED_STAGE = "4.0.conv1.weight"
# A tensor by which each way of naming a network is known.
_MARKS = ("conv_stem.weight", "features.0.0.weight", "layer1.0.conv1.weight", _NUMBERED_STAGE)
# A ResNet's children in a `Sequential`, as fastai and many Lightning modules keep them.
_NUMBERED = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa)(?![a-z])|averag|shadow)|Ema")
# It marks the tensors that lie beside the network, where a wrapper may keep its head.
BESIDE = "^"


def _inside(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    numbers = _NUMBERED if prefix + _NUMBERED_STAGE in tensors else {}
    parts = (
        (*name.removeprefix(prefix).partition("."), tensor)
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    )
    return {numbers.get(first, first) + dot + rest: tensor for first, dot, rest, tensor in parts}


def unwrapped(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The tensors without a prefix such as `module.`, and which of several copies they are."""
    prefixes = [
        name.removesuffix(mark)
        for name in tensors
        for mark in _MARKS
        if f".{name}".endswith(f".{mark}")
    ] or [""]
    prefix = next(filter(_AVERAGED.search, prefixes), prefixes[0])
    # The shortest start of the prefix that no other copy has.
    starts = ["", *(prefix[: dot.end()] for dot in re.finditer(r"\.", prefix))]
    others = [other for other in prefixes if other != prefix]
    scope = next((s for s in starts if not any(o.startswith(s) for o in others)), prefix)
    state = {
        BESIDE + name: tensor
        for name, tensor in tensors.items()
        if name.startswith(scope) and not name.startswith(prefix)
    }
    state = _inside(tensors, prefix) | state
    # Some scripts average only the parameters, and keep the norms' statistics once.
    first = _inside(tensors, prefixes[0])
    state |= {n: t for n, t in first.items() if ".running_" in n and n not in state}
    kind = "averaged weights" if _AVERAGED.search(prefix) else "weights"
    return state, f"{kind} in '{scope[:-1]}'" if others else None


_PICKLED = (".pth", ".pt", ".bin", ".pth.tar", ".ckpt")
_BODY = re.compile(r"(conv1|bn[12]|layer\d|conv_stem|blocks|conv_head|norm_head|features)\.")
_CLASSIFIERS = ("fc.", "classifier.", "head.")
# By name, since it needs torch.
_READ_STATE = "densenas.core.networks.state_dicts:read_state"
_SIDE_PX = 224
_ASSUMED = ("mean", "std", "input_size", "classes")


def is_checkpoint(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return path.is_file() and not is_ours(path)
    authors = path.with_name("net_config").exists() and path.suffix in (".pt", ".pth")
    return path.name.endswith(_PICKLED) and path.is_file() and not authors


def _in_body(name: str, tensor: Any) -> bool:
    """An unknown convolution counts too, so that its network is not taken for a plain one."""
    is_conv = name.endswith(".weight") and tensor.dim() == 4
    return bool(_BODY.match(name)) or (is_conv and not name.startswith((*_CLASSIFIERS, BESIDE)))


def _layers_in(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By module. A loss's class weights and an optimiser's state are no layers."""
    modules: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        module, _, own = name.rpartition(".")
        modules.setdefault(module, {})[own] = tensor
    return {
        module: own
        for module, own in modules.items()
        if {"bias", "running_mean"} & own.keys()
        or ("weight" in own and not re.search("loss|criterion", module))
    }


class Checkpoint(Pretrained):
    """Where neither it nor its user says otherwise, it has ImageNet's size and normalisation."""

    def __init__(self, path: Path) -> None:
        self.name, norm_eps, file = str(path.resolve()), 1e-5, description_of(path)
        tensors, facts = pkgutil.resolve_name(_READ_STATE)(path)
        state, self.copy = unwrapped(tensors)
        if "features.0.0.weight" in state:
            names, norm_eps = timm_modules({name: list(t.shape) for name, t in state.items()})
            parts = ((*name.rpartition(".")[::2], tensor) for name, tensor in state.items())
            state = {f"{names.get(module, module)}.{own}": tensor for module, own, tensor in parts}
            if "conv_head.weight" in state:
                state["conv_head.weight"] = state["conv_head.weight"].flatten(1)[..., None, None]
        self._state = {n: t for n, t in state.items() if _in_body(n, t)}
        stem = self._recognise(path)
        channels = self._state[stem].shape[1]
        if file.bgr:
            self._state[stem] = self._state[stem].flip(1)
        outside = {n: t for n, t in state.items() if n not in self._state}
        outputs = self._take_classifier(_layers_in(outside))
        file = file.completed(facts, channels, outputs or len(file.classes or ()))
        usual = {"mean": IMAGENET_MEAN[:channels], "std": IMAGENET_STD[:channels]}
        self._how = file.preprocessing(usual | {"input_size": _SIDE_PX}, channels)
        self.assumed = frozenset(key for key in _ASSUMED if getattr(file, key) is None)
        self.class_names = file.classes or tuple(map(str, range(outputs)))
        self.architecture = self.layers.architecture(
            input_size=self._how.input_size, channels=channels, norm_eps=norm_eps
        )

    def _recognise(self, path: Path) -> str:
        """Gives the name of its first convolution's weight."""
        shapes = {name: list(tensor.shape) for name, tensor in self._state.items()}
        modules = {name.rpartition(".")[0] for name in shapes}
        with_classifier = shapes | {"fc.weight": [2], "classifier.weight": [2]}
        for kind in (kind for family in FAMILIES for kind in family.KINDS):
            layers, read = LayerList(self.name, with_classifier), reader_for(kind)
            with suppress(MissingTensorError):
                assert read is not None
                read(layers)
                pairs = (pair for sources in layers.sources for pair in sources.values())
                if modules <= {name for pair in pairs for name in pair}:
                    self.kind, self.layers = kind, layers
                    return f"{layers.sources[0]['conv'][0]}.weight"
        raise DensenasError(
            f"{path} holds no architecture that can be read. {SUPPORTED} So are torchvision's of "
            "those names. Any other classifier can be a --teacher as an ONNX file."
        )

    def _take_classifier(self, found: dict[str, dict[str, Any]]) -> int:
        """Gives the number of classes. An architecture only holds one linear layer.

        Any other head is kept apart, and one that knows nothing stands in its place.
        """
        architecture = self.layers.architecture(input_size=_SIDE_PX, channels=3)
        width = architecture.segments[-1].input.channels
        last = [*found.values()][-1] if found else {}
        weight, bias = last.get("weight"), last.get("bias")
        outputs = 0 if weight is None else max(2, len(weight))
        if weight is None or len(found) > 1 or weight.shape[1:] != (width,):
            self.own_head = found
            weight, bias = next(iter(self._state.values())).new_zeros(2, width), None
        bias = 0 * weight[:, 0] if bias is None else bias
        if len(weight) == 1:  # One logit is the second class's lead over the first.
            weight, bias = weight.repeat(2, 1), bias.repeat(2)
            weight[0], bias[0] = 0, 0
        name = self.layers.sources[-1]["linear"][0]
        self._state |= {f"{name}.weight": weight, f"{name}.bias": bias}
        self.layers.shapes = {name: list(tensor.shape) for name, tensor in self._state.items()}
        self.layers.tail["classes"] = len(weight)
        return outputs

    def tensors(self) -> Mapping[str, Any]:
        return self._state

    @property
    def header(self) -> ModelHeader:
        return ModelHeader(
            architecture=self.architecture,
            class_names=self.class_names if self.own_head is None else ("0", "1"),
            preprocessing=self._how,
            parent=Parent(name=self.name, revision=None, licence=None),
        )
