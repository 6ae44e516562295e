"""Whatever can teach or be scored: one of our models, a checkpoint, or any ONNX classifier."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from densenas.core.errors import log
from densenas.core.networks.loading import load_model, model_of
from densenas.core.networks.model import Model
from densenas.core.sources.finding import find_source, home_of
from densenas.core.sources.model_header import Preprocessing, TrainingSet
from densenas.core.storage.cache import short_hash
from densenas.core.storage.run_folder import RunFolder, export_record
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.search.data.readers.reader import some
from densenas.search.training.onnx_network import OnnxFile, read_onnx


@dataclass(frozen=True)
class Classifier:
    """The fields are those of a `Model`. `identity` changes when its answers could."""

    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    network: nn.Module
    trained_on: bytes | None
    temperature: float
    foreign_sources: tuple[str, ...]
    identity: str = ""
    home: RunFolder | None = None
    training_set: TrainingSet | None = None

    @classmethod
    def of(cls, model: Model, identity: str = "", home: RunFolder | None = None) -> "Classifier":
        own = {name: value for name, value in vars(model).items() if name in cls.__annotations__}
        # As it came from the user's folder or file, and not from the hub.
        if model.parent and not (model.parent.revision or model.trained_on):
            own["foreign_sources"] = (model.parent.name,)
        return cls(**own, identity=identity, home=home)

    def knowing(self, class_names: tuple[str, ...]) -> "Classifier":
        """One whose classes only have numbers is taken to have these, in this order."""
        numbers = tuple(map(str, range(len(class_names))))
        if (
            not self.foreign_sources
            or self.trained_on
            or self.class_names != numbers
            or class_names == numbers
        ):
            return self
        log.warning(
            "%s does not name its classes, so they are taken to be in the data's order: %s.",
            *(self.foreign_sources[0], some(class_names)),
        )
        return replace(self, class_names=class_names)


def _from_onnx(file: OnnxFile) -> Classifier:
    path, (network, names, how, temperature) = Path(file.path), read_onnx(file)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    identity = short_hash(f"{digest} {names} {how}")
    found = Classifier(names, how, network, None, temperature, (str(path),), identity)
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
    return found


def load_classifier(source: "Model | StrPath | OnnxFile") -> Classifier:
    if isinstance(source, Model):
        return Classifier.of(source)
    if isinstance(source, OnnxFile) or Path(source).suffix.lower() == ".onnx":
        return _from_onnx(source if isinstance(source, OnnxFile) else OnnxFile(path=str(source)))
    model = model_of(found := find_source(source)) or load_model(source)
    ours = found.model_path and found.model_path.suffix == ".safetensors"
    identity = (
        stored_identity(found.model_path)
        if found.model_path and ours
        else hashlib.sha256(model.to_bytes()).hexdigest()
    )
    return Classifier.of(model, identity, found.home)
