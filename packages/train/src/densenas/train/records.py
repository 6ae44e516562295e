"""The settings of a training, and what it stores about them."""

from typing import ClassVar

from pydantic import Field

from densenas.core.sources.model_header import OperatingPoint, Parent
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Record, added
from densenas.train.engine.plans import Plan
from densenas.train.engine.recipe import PAPER_OPTIMIZER, PRETRAINED_OPTIMIZER, Recipe

_PRETRAINED = {**PRETRAINED_OPTIMIZER, "usual_length": (600, 4, 30)}


class TrainSettings(Recipe):
    """For a pretrained network, what is not given comes from the preset `pretrained`.

    With a teacher, it comes from `distil`. Setting `optimizer` to `sgd` turns that off. For any
    other model that is fine-tuned, it comes from `fine-tune`. A network from a run first keeps
    that run's settings.
    """

    DEFAULT_LENGTH: ClassVar = (9000, 10, 100)
    PRESETS: ClassVar = {
        "default": {},
        "fine-tune": {"optimizer": "sgd", "lr": 0.03, "weight_decay": 1e-4},
        "pretrained": {**_PRETRAINED, "frozen_reduction": 8},
        "distil": {**_PRETRAINED, "feature_weight": 3.0},
        "paper": {**PAPER_OPTIMIZER, "epochs": 240, "batch_size": 1024, "lr": 0.5},
    }

    frozen_reduction: int = Field(default=0, ge=0)
    """The first layers keep their given weights down to this reduction of the input."""

    validation_fraction: float | None = Field(default=None, ge=0, lt=1)
    """The share of the training images that is kept back to calibrate confidence on.

    By default it is 5%, from 50 to 1,000 images, but no more than a tenth. With `--max-missed`, it
    is up to a quarter.
    """
    teacher_weight: float = Field(default=0.7, ge=0, le=1)
    """With a teacher, the share of the loss that is on its answers and not on the labels."""
    temperature: float = Field(default=2.0, gt=0)
    """How far the teacher's and the student's logits are softened."""
    feature_weight: float = added(0.0, ge=0)
    """The weight of a further loss, on the features that the teacher's head reads."""
    lr_share: float = added(1.0, gt=0, le=1)
    """The share of the learning rate that is used. A parent that goes on learning gets a third."""

    def lr_at(self, step: int, total_steps: int) -> float:
        return self.lr_share * super().lr_at(step, total_steps)


class Goal(Record):
    """What the user asks of a model's decision. It is met after training, so no plan holds it."""

    good: str | None = None
    max_missed_percent: float | None = Field(default=None, gt=0, lt=100)

    def after(self, earlier: OperatingPoint | None) -> "Goal":
        """What is not given stays as it was."""
        if earlier is None:
            return self
        return Goal(
            good=self.good or earlier.good,
            max_missed_percent=self.max_missed_percent or earlier.max_missed_percent,
        )


class TrainPlan(Plan):
    """Earlier releases stored no `class_names`, and numbered the classes as the data did."""

    FORMAT: ClassVar[str] = "densenas-train-settings"

    architecture: Architecture
    settings: TrainSettings
    init_sha256: str | None = None
    parent: Parent | None = added(None)
    teacher_identity: str | None = added(None)
    class_names: tuple[str, ...] | None = added(None)
    keeps_images_back: bool = added(True)
