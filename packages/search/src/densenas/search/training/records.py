"""What a training stores about its settings and its result."""

from typing import ClassVar, Self

from densenas.core.sources.model_header import Parent
from densenas.core.spaces.architecture import Architecture, Size
from densenas.core.storage.documents import Document
from densenas.core.storage.records import added
from densenas.search.engine.scoring import Evaluation
from densenas.search.engine.stages import Plan
from densenas.search.training.settings import TrainSettings


class TrainPlan(Plan):
    """Earlier releases stored no `class_names`, and numbered the classes as the data did."""

    FORMAT: ClassVar[str] = "densenas-train-settings"

    architecture: Architecture
    settings: TrainSettings
    init_sha256: str | None = None
    parent: Parent | None = added(None)
    teacher_identity: str | None = added(None)
    class_names: tuple[str, ...] | None = added(None)

    @classmethod
    def from_dict(cls, values: object, source: str) -> Self:
        plan = super().from_dict(values, source)
        return plan.replace(settings=plan.settings.upgraded(bool(plan.parent)))


class TrainResult(Evaluation, Document):
    """Accuracy on the test images, which are looked at once, after the last step.

    `temperature` was fitted on `validation_images`, unless their `validation_groups` are too few.
    `copied_images` counts the scored images with a copy among the training images, which only
    earlier releases scored.
    """

    FORMAT: ClassVar[str] = "densenas-train-result"

    model: str
    history: tuple[dict[str, float], ...]
    parent: str | None = None
    input_size: Size | None = None
    temperature: float | None = None
    validation_images: int = 0
    validation_groups: int | None = added(None)
    copied_images: int | None = None
    # Each class's training and test images.
    counts: dict[str, tuple[int, int]] | None = None
    data_warnings: tuple[str, ...] = ()
    teacher_top1: float | None = added(None)
    teacher_input_size: Size | None = added(None)
    top1_with_slips: dict[str, float] = added({})
