"""The settings of a training, and their presets."""

from typing import ClassVar, Self

from pydantic import Field

from densenas.search.engine.recipe import PAPER_OPTIMIZER, Recipe

_PRETRAINED_LENGTH = (700, 4, 30)


class TrainSettings(Recipe):
    """For a pretrained network, what is not given comes from the preset `pretrained`.

    Setting `optimizer` to `sgd` turns that off.
    """

    DEFAULT_LENGTH: ClassVar = (9000, 10, 100)
    PRESETS: ClassVar = {
        "default": {},
        "fine-tune": {"optimizer": "sgd", "lr": 0.03, "weight_decay": 1e-4},
        "pretrained": {
            "optimizer": "adamw",
            "batch_size": 32,
            "lr": 4e-4,
            "classifier_lr_scale": 5.0,
            "warmup_fraction": 0.1,
            "weight_decay": 0.01,
            "augment": "photo",
            "frozen_reduction": 8,
        },
        "paper": {**PAPER_OPTIMIZER, "epochs": 240, "batch_size": 1024, "lr": 0.5},
    }

    frozen_reduction: int = Field(default=0, ge=0)
    """The first layers keep their given weights down to this reduction of the input."""

    def default_length(self) -> tuple[int, int, int]:
        return _PRETRAINED_LENGTH if self.optimizer == "adamw" else self.DEFAULT_LENGTH

    def for_pretrained(self, photos: bool) -> Self:
        """Tiny images are not `photos`: a crop cuts their subject off, and their edges differ."""
        if self.given.get("optimizer") == "sgd":
            return self
        crops = {} if photos else {"augment": "light", "frozen_reduction": 0}
        return self.parse(self.PRESETS["pretrained"] | crops | self.given, "Settings")
