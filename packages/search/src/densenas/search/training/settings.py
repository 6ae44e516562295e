"""The settings of a training, and their presets."""

from typing import ClassVar

from pydantic import AliasChoices, Field

from densenas.search.engine.recipe import PAPER_OPTIMIZER, PRETRAINED_OPTIMIZER, Recipe

_PRETRAINED_LENGTH = (600, 4, 30)
_PRETRAINED = {**PRETRAINED_OPTIMIZER, "usual_length": _PRETRAINED_LENGTH}
_TEMPERATURE_NAMES = AliasChoices("teacher_temperature", "temperature")


class TrainSettings(Recipe):
    """For a pretrained network, what is not given comes from the preset `pretrained`.

    With a teacher, it comes from `distil`. Setting `optimizer` to `sgd` turns that off. For any
    other model that is fine-tuned, it comes from `fine-tune`. A network from a run first keeps
    that run's settings.
    """

    DEFAULT_LENGTH: ClassVar = (9000, 10, 100)
    PRETRAINED_LENGTH: ClassVar = _PRETRAINED_LENGTH
    PRESETS: ClassVar = {
        "default": {},
        "fine-tune": {"optimizer": "sgd", "lr": 0.03, "weight_decay": 1e-4},
        "pretrained": {**_PRETRAINED, "frozen_reduction": 8},
        "distil": _PRETRAINED,
        "paper": {**PAPER_OPTIMIZER, "epochs": 240, "batch_size": 1024, "lr": 0.5},
    }

    frozen_reduction: int = Field(default=0, ge=0)
    """The first layers keep their given weights down to this reduction of the input."""

    validation_fraction: float | None = Field(default=None, ge=0, lt=1)
    """The share of the training images that is kept back to calibrate confidence on.

    By default it is 5%, from 50 to 1,000 images, but no more than a tenth.
    """
    teacher_weight: float = Field(default=0.7, ge=0, le=1)
    """With a teacher, the share of the loss that is on its answers and not on the labels."""
    temperature: float = Field(default=2.0, gt=0, validation_alias=_TEMPERATURE_NAMES)
    """How far the teacher's and the student's logits are softened. Also `teacher_temperature`."""

    @property
    def teacher_temperature(self) -> float:
        """The stored name is older than a model's own temperature, which calibrates it."""
        return self.temperature
