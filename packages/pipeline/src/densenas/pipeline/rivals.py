"""The user's own model, scored on a run's test images and timed on its device."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model_files import load_model
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.sources.resolve import load_architecture
from densenas.core.spaces.architecture import Size
from densenas.core.storage.records import Document, added
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.latency.backends.base import Backend
from densenas.latency.measuring.measurement import measure_under
from densenas.latency.measuring.shipped import ShippedFile
from densenas.latency.tables.table import table_of
from densenas.latency.timing.runner import Runner
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.plans import data_for
from densenas.train.evaluation.evaluate import score_on
from densenas.train.evaluation.test_images import ScoredImages
from densenas.train.run import Run
from densenas.train.tasks.results import Score
from densenas.train.teachers.distillation import load_vetted
from densenas.train.teachers.predictor import Predictor


class Rival(Document):
    """It stands beside the model of that identity. `measured_ms` covers what the budget does."""

    FORMAT: ClassVar[str] = "densenas-rival"

    name: str
    model_identity: str
    input_size: Size
    top1: float | None = added(None)
    map50: float | None = added(None)
    measured_ms: float | None
    foreign_sources: tuple[str, ...]

    @property
    def score(self) -> Score:
        return Score(self.top1, self.map50)


def _load(source: str, found: Predictor, backend: Backend) -> Runner:
    if not source.lower().endswith(".onnx"):
        network = load_architecture(source, found.preprocessing.input_size)
        return backend.load_budgeted(network.whole, found.preprocessing)
    if backend.settings.frame_size:
        raise DensenasError("The way from a frame to someone else's file is not known.")
    return ShippedFile(Path(source), found.preprocessing.input_size).load(backend)


def add_rival(
    run: Run, rival: StrPath | ModelFile, found: Predictor, measure: bool = True
) -> Rival:
    """`found` is that model, as `load_vetted` gives it. It is not scored on its own labels."""
    folder = run.folder
    scored = ScoredImages.of(load_model(folder.path), folder, run.data)
    if not scored.own:
        raise DensenasError(
            f"The images are no longer those of {folder.path}, so nothing can be compared."
        )
    score, is_teacher = Score(), run.data.scored_against == "teacher"
    is_teacher &= (run.data.labelled_by or "").startswith(Path(str(rival)).name)
    if not is_teacher:
        score = score_on(found, scored.for_other(found), run.ranks.alone).score
    measured_ms = None
    if measure and (table := table_of(folder)):
        try:
            measured_ms = measure_under(table, partial(_load, str(rival), found)).measured_ms
        except DensenasError as error:
            log.warning("%s is not timed. %s", rival, error)
    result = Rival(
        name=Path(str(rival)).name,
        model_identity=stored_identity(folder.model),
        input_size=found.preprocessing.input_size,
        top1=score.top1,
        map50=score.map50,
        measured_ms=measured_ms,
        foreign_sources=found.foreign_sources if score else (),
    )
    result.save(folder.rival)
    return result


@without_tf32()
def add_rival_later(path: StrPath, rival: StrPath | ModelFile) -> None:
    run = Run(folder := RunFolder(path), data_for(folder, None), Distributed.join(None))
    model = load_model(path)
    add_rival(
        run, rival, load_vetted(rival, run.data.with_classes_of(model.class_names), run.ranks)
    )
