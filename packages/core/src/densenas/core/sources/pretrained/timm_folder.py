"""From timm's `config.json` and `model.safetensors` to one of our architectures."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors
from pydantic import ConfigDict, Field

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader
from densenas.core.sources.pretrained.base import SUPPORTED, Pretrained, reader_for
from densenas.core.sources.pretrained.description import description_of
from densenas.core.sources.pretrained.hub import WEIGHTS, Files
from densenas.core.sources.pretrained.layer_list import LayerList
from densenas.core.storage.files import read_json
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath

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


class TimmFolder(Pretrained):
    """On the hub, or here."""

    def __init__(self, source: StrPath) -> None:
        self._files = files = Files(source)
        self.name = files.name
        stored = read_json(files.config)
        family = stored.get("architecture") if isinstance(stored, dict) else None
        self.kind = str(family)
        if not (read := reader_for(self.kind)):
            what = f"is a {family}, which cannot be read" if family else "is not in timm's format"
            raise DensenasError(f"{files.name} {what}. {SUPPORTED}")
        self._config = config = _Config.parse(stored, str(files.config))
        arguments = {"global_pool": config.global_pool, **config.model_args}
        if arguments["global_pool"] == "avg":
            del arguments["global_pool"]
        if changed := [key for key in arguments if key not in _HARMLESS]:
            raise DensenasError(
                f"{files.name} changes {family}'s {', '.join(changed)}. {SUPPORTED}"
            )
        with self.opened() as tensors:
            names = tensors.keys()
            shapes = {name: tensors.get_slice(name).get_shape() for name in names}
        self.layers = LayerList(files.name, shapes)
        read(self.layers)
        channels, *size = config.pretrained_cfg.input_size
        self.architecture = self.layers.architecture(input_size=size, channels=channels)
        classes, facts = self.architecture.classes, {"label_names": config.label_names}
        self._file = file = description_of(source).completed(facts, channels, classes)
        self.class_names = file.classes or tuple(map(str, range(classes)))
        self.assumed = frozenset([] if file.classes else ["classes"])
        self.architecture = self.architecture.replace(input_size=file.input_size or size)
        if file.bgr:
            raise DensenasError(f"timm's networks take RGB. Remove {file.flag('bgr')}.")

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

    def tensors(self) -> Mapping[str, Any]:
        with self.opened("pt") as stored:
            return {name: stored.get_tensor(name) for name in self.layers.shapes}

    @property
    def header(self) -> ModelHeader:
        given = self._config.pretrained_cfg
        values = {
            **given.model_dump(include={"mean", "std"}),
            "input_size": self.architecture.input_size,
            "crop_fraction": min(given.crop_pct, 1.0),
            "interpolation": "bilinear" if given.interpolation == "bilinear" else "bicubic",
        }
        return ModelHeader(
            architecture=self.architecture,
            class_names=self.class_names,
            preprocessing=self._file.preprocessing(values, self.architecture.channels),
            parent=self._files.parent(given.license),
        )
