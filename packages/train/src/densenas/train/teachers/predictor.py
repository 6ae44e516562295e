"""Whatever can teach or be scored: one of our models or files, a checkpoint, an ONNX file."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from densenas.core.errors import DensenasError
from densenas.core.networks.heads import with_own_head
from densenas.core.networks.model import Model
from densenas.core.networks.model_files import answering, load_model, model_of
from densenas.core.networks.novelty import is_flat
from densenas.core.ops.detector import BOX_VALUES, MOST_BOXES, ROW_VALUES
from densenas.core.sources.model_header import OperatingPoint, Preprocessing, TrainingSet
from densenas.core.sources.pretrained.description import ModelFile, describing, description_of
from densenas.core.sources.resolve import find_source, home_of
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import RunFolder, export_record
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.data.batches.loader import network_input
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.sets.boxes import BoxedImages
from densenas.data.sets.dataset import Data
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks import TASKS, Task
from densenas.train.teachers.onnx_detector import OnnxDetector
from densenas.train.teachers.onnx_network import read_onnx, weights_digest


@dataclass(frozen=True)
class Predictor:
    """The fields are those of a `Model`. `identity` changes when its answers could.

    `file` is set for someone else's file, which flags can describe. `assumed` names the fields of
    it that nobody has stated. There is an `architecture` only if it describes `network` exactly.
    Someone else's `detector` takes frames as they are, in place of a `network`.
    """

    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    network: nn.Module
    trained_on: bytes | None
    temperature: float
    foreign_sources: tuple[str, ...]
    identity: str = ""
    home: RunFolder | None = None
    training_set: TrainingSet | None = None
    file: ModelFile | None = None
    assumed: frozenset[str] = frozenset()
    architecture: Architecture | None = None
    threshold: float | None = None
    operating_point: OperatingPoint | None = None
    with_novelty: nn.Module | None = None
    detector: OnnxDetector | None = None
    licence: str | None = None

    @classmethod
    def of(cls, model: Model, identity: str = "", home: RunFolder | None = None) -> "Predictor":
        own = {name: value for name, value in vars(model).items() if name in cls.__annotations__}
        # As it came from the user's folder or file, and not from the hub.
        if model.parent and not (model.parent.revision or model.trained_on):
            own["foreign_sources"] = (model.parent.name,)
            if model.class_names == tuple(map(str, range(len(model.class_names)))):
                own["assumed"] = frozenset(["classes"])
        own["licence"] = model.parent and model.parent.licence
        return cls(**own, identity=identity, home=home, with_novelty=model.with_novelty)

    @property
    def task(self) -> Task:
        """Only a detector has a threshold."""
        return TASKS[self.threshold is not None]

    def tried_on(self, frames: Iterable[Image.Image]) -> "Predictor":
        """With the way to read its file settled, where that takes some frames."""
        return replace(self, detector=self.detector.tried_on(frames)) if self.detector else self

    def network_on(self, loader: RankLoader) -> Callable[[Tensor], Any]:
        """For one pass over the loader's images."""
        if not (detector := self.detector):
            return loader.ranks.copy_of(self.with_novelty or self.network)
        store, indices = loader.images.store, iter(loader.images.indices[loader.positions])

        def rows(index: int) -> Tensor:
            try:
                frame = store.frame(index, self.preprocessing.pixel_range)
            except UnreadableImageError:  # The loader names it, and leaves it out.
                return torch.zeros(MOST_BOXES, ROW_VALUES)
            return torch.from_numpy(detector.rows(frame))

        return lambda images: torch.stack([*map(rows, islice(indices, len(images)))])

    @torch.no_grad()
    def outputs_for(self, frame: Image.Image) -> tuple[Tensor, bool | None]:
        """As a batch of one, and whether the frame is unknown, if the model can tell."""
        if self.detector:
            return torch.from_numpy(self.detector.rows(frame))[None], None
        values = network_input(frame, self.preprocessing)
        if self.with_novelty is None:
            return self.network(values), None
        outputs, novelty = self.with_novelty(values)
        return outputs, bool(is_flat(values, self.preprocessing)) or not novelty <= 1

    def knowing(self, class_names: tuple[str, ...]) -> "Predictor":
        """With the data's spelling of its classes. If it names none, it is taken to have these."""
        if "classes" in self.assumed:
            if len(self.class_names) != len(class_names):
                file = self.file or ModelFile(path=self.foreign_sources[0])
                raise DensenasError(
                    f"{file} tells {len(self.class_names)} classes apart without naming them, "
                    f"and the data has {len(class_names)}. Check --data, or name its classes with "
                    f"{file.flag('classes')}."
                )
            return replace(self, class_names=class_names)
        names = self.class_names
        for key in (_spelling, _without_number) if self.file else ():
            theirs = {key(name): name for name in class_names if name not in names}
            spelt = tuple(n if n in class_names else theirs.get(key(n), n) for n in names)
            names = spelt if len({*spelt}) == len(spelt) else names
        return replace(self, class_names=names)

    def in_order_of(self, class_names: tuple[str, ...]) -> "Predictor":
        """With outputs for just these of its classes."""
        if class_names == self.class_names:
            return self
        numbers = [*map(self.class_names.index, class_names)]
        outputs = _Outputs(numbers + [*range(-BOX_VALUES, 0)] * (self.threshold is not None))
        network = nn.Sequential(self.network, outputs)
        plain = replace(self, architecture=None, operating_point=None, with_novelty=None)
        return replace(plain, class_names=class_names, network=network)


def check_task(name: object, model: Model | Predictor, data: Data) -> None:
    if (finds_boxes := model.threshold is not None) != isinstance(data.train, BoxedImages):
        raise DensenasError(
            f"{name} is a {'detector' if finds_boxes else 'classifier'}, and these images have "
            f"{data.train.LABELS}. Check --data and --labels."
        )


class _Outputs(nn.Module):
    def __init__(self, numbers: list[int]) -> None:
        super().__init__()
        self._numbers = numbers

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self._numbers]


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold())


def _without_number(name: str) -> str:
    return re.sub(r"^\d+[ .]+", "", _spelling(name))


def _from_onnx(file: ModelFile) -> Predictor:
    path, (network, classes, how, temperature, more) = Path(file.path), read_onnx(file)
    names = tuple(map(str, range(classes))) if isinstance(classes, int) else classes
    digest = weights_digest(path)
    identity = short_hash(f"{digest} {names} {how}")
    found = Predictor(names, how, network, None, temperature, (str(path),), identity)
    found = replace(found, **more)
    # Our own file, beside the model that it was made from, has that model's training images.
    home, record = home_of(path), export_record(path) or {}
    if (
        home
        and home.model.exists()
        and (record.get("sha256"), record.get("model_identity"))
        == (digest, stored_identity(home.model))
    ):
        model = Model.load(home.model)
        return replace(
            found,
            trained_on=model.trained_on,
            training_set=model.training_set,
            foreign_sources=model.foreign_sources,
            home=home,
        )
    return replace(found, file=file, assumed=frozenset(["classes"] * isinstance(classes, int)))


def load_predictor(source: "Model | StrPath | ModelFile") -> Predictor:
    if isinstance(source, Model):
        return Predictor.of(answering(source))
    if (file := description_of(source)).is_onnx:
        return _from_onnx(file)
    with describing(file):
        found = find_source(file.path if isinstance(source, ModelFile) else source)
    model = model_of(found) or load_model(file.path)
    ours = found.model_path and found.model_path.suffix == ".safetensors"
    identity = (
        stored_identity(found.model_path)
        if found.model_path and ours
        else hashlib.sha256(model.to_bytes()).hexdigest()
    )
    classifier, given = Predictor.of(model, identity, found.home), found.pretrained
    if not (given and classifier.foreign_sources):
        answering(model)
        return classifier
    classifier = replace(classifier, file=file, assumed=given.assumed)
    if given.own_head is None:
        return classifier
    digest = hashlib.sha256(Path(file.path).read_bytes()).hexdigest()
    return replace(
        classifier,
        class_names=given.class_names,
        network=with_own_head(given, model),
        architecture=None,
        identity=short_hash(f"{digest} {identity} {given.class_names}"),
    )
