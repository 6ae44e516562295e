"""The user's own model, scored on a run's test images and timed on its device."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from densenas.core.errors import DensenasError, log
from densenas.core.networks.loading import load_model
from densenas.core.sources.finding import load_architecture
from densenas.core.spaces.architecture import Size
from densenas.core.storage.documents import Document
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.latency.backends.base import Backend
from densenas.latency.measuring.measurement import measure_under
from densenas.latency.measuring.shipped import load_file
from densenas.latency.tables.table import table_of
from densenas.latency.timing.runner import Runner
from densenas.search.data.dataset import Data
from densenas.search.engine.distributed import Distributed, choose_device
from densenas.search.engine.stages import data_for
from densenas.search.training.classifiers import Classifier, load_classifier
from densenas.search.training.distilling import for_classes_of
from densenas.search.training.evaluation import score_on
from densenas.search.training.onnx_network import OnnxFile
from densenas.search.training.scored_images import ScoredImages


class Rival(Document):
    """It stands beside the model of that identity. `measured_ms` covers what the budget does."""

    FORMAT: ClassVar[str] = "densenas-rival"

    name: str
    model_identity: str
    input_size: Size
    top1: float
    measured_ms: float | None
    foreign_sources: tuple[str, ...]


def _load(source: str, found: Classifier, backend: Backend) -> Runner:
    if not source.lower().endswith(".onnx"):
        network = load_architecture(source, found.preprocessing.input_size)
        return backend.load_budgeted(network.whole, found.preprocessing)
    if backend.settings.frame_size:
        raise DensenasError("The way from a frame to someone else's file is not known.")
    return load_file(Path(source), backend, found.preprocessing.input_size)


def rival_for(rival: StrPath | OnnxFile, data: Data) -> Classifier:
    return for_classes_of(data, rival, load_classifier(rival), Distributed(choose_device("cpu")))


def add_rival(
    run: StrPath,
    rival: StrPath | OnnxFile,
    data: StrPath | Data | None = None,
    *,
    measure: bool = True,
    device: str | None = None,
    workers: int | None = None,
) -> Rival:
    folder = RunFolder(run)
    scored = ScoredImages.of(load_model(run), folder, data_for(folder, data))
    if not scored.own:
        raise DensenasError(f"The images are no longer those of {run}, so nothing can be compared.")
    found = rival_for(rival, scored.data)
    top1 = score_on(found, scored.for_other(found), device, workers).top1
    measured_ms = None
    if measure and (table := table_of(folder)):
        try:
            measured_ms = measure_under(
                table, None, partial(_load, str(rival), found), None
            ).measured_ms
        except DensenasError as error:
            log.warning("%s is not timed. %s", rival, error)
    result = Rival(
        name=Path(str(rival)).name,
        model_identity=stored_identity(folder.model),
        input_size=found.preprocessing.input_size,
        top1=top1,
        measured_ms=measured_ms,
        foreign_sources=found.foreign_sources,
    )
    result.save(folder.rival)
    return result
