"""From timm's `config.json` and `model.safetensors` to one of our architectures."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors
from pydantic import ConfigDict, Field

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader, Preprocessing
from densenas.core.sources.pretrained import efficientnet, mobilenet_v3, mobilenet_v4, resnet
from densenas.core.sources.pretrained.fetching import Files
from densenas.core.sources.pretrained.hub import EXAMPLE, WEIGHTS
from densenas.core.sources.pretrained.layer_list import LayerList
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.reading import read_json
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath

_READERS: dict[str, Callable[[re.Match[str], LayerList], None]] = {
    family.NAMES: family.read for family in (mobilenet_v3, mobilenet_v4, efficientnet, resnet)
}
_SUPPORTED = (
    "These of timm's networks are supported, without the prefix tf_: mobilenetv3_small and _large, "
    "mobilenetv4_conv, mobilenetv2, efficientnet_b0 to _b5, efficientnet_lite, and resnet18, 34, "
    f"50, 101 and 152. One is {EXAMPLE}."
)
# The arguments that change nothing in inference, or that the tensors' shapes show.
_HARMLESS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate", "drop_connect_rate"}


class _Input(Record):
    model_config = ConfigDict(extra="ignore")

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 0.875
    interpolation: str = "bicubic"
    license: str | None = None


class _Config(Record):
    model_config = ConfigDict(extra="ignore")

    architecture: str
    pretrained_cfg: _Input
    global_pool: str = "avg"
    model_args: dict[str, Any] = Field(default_factory=dict)
    label_names: Any = None


class Pretrained:
    """The architecture comes from the tensors' shapes."""

    def __init__(self, source: StrPath) -> None:
        self._files = files = Files(source)
        self.name = files.name
        stored = read_json(files.config)
        family = stored.get("architecture") if isinstance(stored, dict) else None
        known = [(m, read) for p, read in _READERS.items() if (m := re.fullmatch(p, str(family)))]
        if not known:
            what = f"is a {family}, which cannot be read" if family else "is not in timm's format"
            raise DensenasError(f"{files.name} {what}. {_SUPPORTED}")
        self._config = config = _Config.parse(stored, str(files.config))
        arguments = {"global_pool": config.global_pool, **config.model_args}
        changed = [
            k
            for k, v in arguments.items()
            if k not in _HARMLESS and (k, v) != ("global_pool", "avg")
        ]
        if changed:
            raise DensenasError(
                f"{files.name} changes {family}'s {', '.join(changed)}. {_SUPPORTED}"
            )
        with self.opened() as tensors:
            names = tensors.keys()
            shapes = {name: tensors.get_slice(name).get_shape() for name in names}
        self._layers = layers = LayerList(files.name, shapes)
        [(match, read)] = known
        read(match, layers)
        channels, *size = config.pretrained_cfg.input_size
        body = {"fixed": layers.fixed, "blocks": layers.blocks, **layers.tail}
        self.architecture = Architecture.parse(
            {"input_size": size, "channels": channels, **body}, files.name
        )

    @contextmanager
    def opened(self, framework: str = "np") -> Iterator[Any]:
        path = self._files.path(WEIGHTS)
        try:
            with safetensors.safe_open(path, framework) as tensors:
                yield tensors
        except safetensors.SafetensorError as error:
            raise DensenasError(
                f"{path} is truncated or damaged ({error}). Fetch it again."
            ) from None

    def their_name(self, ours: str) -> str:
        """Ours are LAYER.NODE.conv.weight, LAYER.NODE.norm.bias or LAYER.linear.weight."""
        layer, node, *part, tensor = ours.split(".")
        conv, norm = self._layers.sources[int(layer)][node]
        return f"{norm if part == ['norm'] else conv}.{tensor}"

    def check_tensors(self, shapes: Mapping[str, list[int]]) -> None:
        """These must be all that the file has. They go by their names there."""
        layers = self._layers
        odd = [name for name, shape in shapes.items() if layers.shape(name) != shape]
        odd += [n for n in layers.shapes if n not in shapes and "num_batches_tracked" not in n]
        if odd:
            raise DensenasError(
                f"{layers.name} has a tensor that does not fit a {self._config.architecture}: "
                f"'{odd[0]}'. Check that config.json belongs to these weights."
            )

    @property
    def header(self) -> ModelHeader:
        given = self._config.pretrained_cfg
        values = {
            **given.model_dump(include={"mean", "std"}),
            "input_size": self.architecture.input_size,
            "crop_fraction": min(given.crop_pct, 1.0),
            "interpolation": "bilinear" if given.interpolation == "bilinear" else "bicubic",
        }
        names, classes = self._config.label_names, self.architecture.classes
        if not (isinstance(names, list) and len(set(map(str, names))) == len(names) == classes):
            names = range(classes)
        return ModelHeader(
            architecture=self.architecture,
            class_names=tuple(map(str, names)),
            preprocessing=Preprocessing.parse(values, str(self._files.config)),
            parent=self._files.parent(given.license),
        )
