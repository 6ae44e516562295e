"""The settings of a search and of a training, and their presets."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from densenas.core.errors import DensenasError
from densenas.core.files import Record
from densenas.search.data.augmentation import Augment


class Recipe(Record):
    """How weights are trained. Batch sizes are totals over all ranks and accumulated parts."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]]
    # The default schedule: this many steps, in whole epochs within these bounds.
    DEFAULT_LENGTH: ClassVar[tuple[int, int, int]]

    epochs: int | None = Field(default=None, ge=1)
    steps: int | None = Field(default=None, ge=1)
    max_minutes: float | None = Field(default=None, gt=0)
    batch_size: int = Field(default=64, ge=2)
    accumulate: int = Field(default=1, ge=1)
    lr: float = Field(default=0.25, gt=0)
    final_lr: float = Field(default=0.0, ge=0)
    warmup_fraction: float = Field(default=0.05, ge=0, lt=1)
    momentum: float = Field(default=0.9, gt=0, lt=1)
    nesterov: bool = True
    weight_decay: float = Field(default=1e-4, ge=0)
    decay_norms: bool = False
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    clip_norm: float | None = Field(default=5.0, gt=0)
    augment: Augment = "light"
    balance: bool = False
    mixed_precision: bool = True
    seed: int = Field(default=0, ge=0, lt=2**32)

    @classmethod
    def preset(cls, name: str = "default", **changes: object) -> Self:
        """A preset with some settings changed. Changes that are None are left out."""
        if name not in cls.PRESETS:
            raise DensenasError(f"No preset '{name}'. Use one of: {', '.join(cls.PRESETS)}.")
        given = {key: value for key, value in changes.items() if value is not None}
        values = dict(cls.PRESETS[name])
        if "target" in given:
            values.pop("cost_weight", None)
        return cls.parse(values | given, "Settings")

    def total_steps(self, steps_per_epoch: int) -> int:
        steps, fewest, most = self.DEFAULT_LENGTH
        epochs = self.epochs or min(max(math.ceil(steps / steps_per_epoch), fewest), most)
        return self.steps or epochs * steps_per_epoch

    def lr_at(self, step: int, total_steps: int) -> float:
        """A linear warm-up, then a cosine."""
        warmup = int(self.warmup_fraction * total_steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / (total_steps - warmup)
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * done)) / 2


_PAPER_OPTIMISER = {
    "warmup_fraction": 0.0,
    "nesterov": False,
    "weight_decay": 4e-5,
    "decay_norms": True,
    "clip_norm": None,
    "augment": "paper",
}


class TrainSettings(Recipe):
    DEFAULT_LENGTH: ClassVar = (9000, 10, 100)
    PRESETS: ClassVar = {
        "default": {},
        "fine-tune": {"lr": 0.03, "weight_decay": 1e-4},
        "paper": {**_PAPER_OPTIMISER, "epochs": 240, "batch_size": 1024, "lr": 0.5},
    }


class SearchSettings(Recipe):
    """Costs are milliseconds with a table, and millions of MACs without one.

    `target` is a cost or a (low, high) range. `cost_weight` is a fixed λ instead, in the loss
    λ·ln(cost)/ln(`cost_base`). With neither, the target is the mean cost of a random network.
    """

    DEFAULT_LENGTH: ClassVar = (3000, 4, 50)
    PRESETS: ClassVar = {
        "default": {},
        "paper": {
            **_PAPER_OPTIMISER,
            "epochs": 150,
            "batch_size": 352,
            "lr": 0.2,
            "final_lr": 1e-5,
            "label_smoothing": 0.0,
            "cost_weight": 0.15,
            "share_weights": False,
            "affine_norm": False,
            "paths": "all",
            "arch_every": None,
            "arch_lr": 3e-4,
            "arch_weight_decay": 1e-3,
        },
    }

    target: tuple[float, float] | None = None
    cost_weight: float | None = Field(default=None, ge=0)
    cost_base: float = Field(default=15.0, gt=1)
    cost_model: Literal["chained", "local"] = "chained"
    share_weights: bool = True
    affine_norm: bool = True
    paths: Literal["sampled", "all"] = "sampled"
    weights_only_fraction: float = Field(default=1 / 3, ge=0, lt=1)
    # Weight steps for each architecture step. None alternates whole epochs of each.
    arch_every: int | None = Field(default=5, ge=1)
    arch_lr: float | None = Field(default=None, gt=0)
    arch_weight_decay: float = Field(default=0.0, ge=0)
    validation_fraction: float = Field(default=0.2, gt=0, lt=1)
    max_classes: int | None = Field(default=None, ge=2)
    candidates: int = Field(default=100, ge=1, le=1000)

    @field_validator("target", mode="before")
    @classmethod
    def _as_range(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.target and self.cost_weight is not None:
            raise ValueError("give a target or a fixed lambda, not both")
        if self.target and not 0 < self.target[0] <= self.target[1]:
            raise ValueError("a target must be positive, and a range must go from low to high")
        return self
