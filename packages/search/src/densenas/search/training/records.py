"""What a training stores about its settings and its result."""

from typing import ClassVar

from densenas.core.arch import Architecture, Size
from densenas.core.files import Document, added
from densenas.core.model import Parent
from densenas.search.engine.scoring import Evaluation
from densenas.search.engine.stages import Plan
from densenas.search.training.settings import TrainSettings


class TrainPlan(Plan):
    FORMAT: ClassVar[str] = "densenas-train-settings"

    architecture: Architecture
    settings: TrainSettings
    init_sha256: str | None = None
    parent: Parent | None = added(None)
    teacher_identity: str | None = added(None)


class TrainResult(Evaluation, Document):
    """Accuracy on the test images, which are looked at once, after the last step.

    `temperature` was fitted on `validation_images`. `copied_images` counts the test images with an
    exact or a resized copy among the training images.
    """

    FORMAT: ClassVar[str] = "densenas-train-result"

    model: str
    history: tuple[dict[str, float], ...]
    parent: str | None = None
    input_size: Size | None = None
    temperature: float | None = None
    validation_images: int = 0
    copied_images: int | None = None
    # Each class's training and test images.
    counts: dict[str, tuple[int, int]] | None = None
    data_warnings: tuple[str, ...] = ()
