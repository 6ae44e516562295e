"""The settings of a training, and their presets."""

from typing import ClassVar

from densenas.search.engine.recipe import PAPER_OPTIMIZER, Recipe


class TrainSettings(Recipe):
    DEFAULT_LENGTH: ClassVar = (9000, 10, 100)
    PRESETS: ClassVar = {
        "default": {},
        "fine-tune": {"lr": 0.03, "weight_decay": 1e-4},
        "paper": {**PAPER_OPTIMIZER, "epochs": 240, "batch_size": 1024, "lr": 0.5},
    }
