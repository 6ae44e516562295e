"""The settings of a search, and their presets."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from densenas.core.storage.records import added
from densenas.train.engine.recipe import PAPER_OPTIMIZER, PRETRAINED_OPTIMIZER, Recipe


class SearchSettings(Recipe):
    """Costs are milliseconds with a table, and millions of MACs without one.

    With neither `target` nor `cost_weight`, the target is the mean cost of a random network.
    Pruning trains no supernet, so there the recipe is that of the parent's fine-tuning.
    """

    DEFAULT_LENGTH: ClassVar = (3000, 4, 50)
    PRESETS: ClassVar = {
        "default": {},
        "pretrained": {**PRETRAINED_OPTIMIZER, "validation_fraction": 0.15, "candidates": 30},
        "paper": {
            **PAPER_OPTIMIZER,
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
    """The budget: one cost, or a (low, high) range to derive several networks from."""
    cost_weight: float | None = Field(default=None, ge=0)
    """A fixed λ in the loss λ·ln(cost)/ln τ, instead of a target."""
    cost_base: float = Field(default=15.0, gt=1)
    """τ in that loss."""
    cost_model: Literal["chained", "local"] = "chained"
    """Whether that loss counts a layer by how often paths reach it (chained) or always (local)."""
    share_weights: bool = True
    """Whether candidates are slices of shared weights."""
    affine_norm: bool = True
    """Whether the supernet's norms have a scale and a shift."""
    paths: Literal["sampled", "all"] = "sampled"
    """Whether a step runs one sampled path or all connections."""
    weights_only_fraction: float = Field(default=1 / 3, ge=0, lt=1)
    """The share of the schedule that passes before α and β begin to learn."""
    arch_every: int | None = Field(default=5, ge=1)
    """Weight steps for each architecture step. None alternates whole epochs of each."""
    arch_lr: float | None = Field(default=None, gt=0)
    """The learning rate of α and β. By default it follows the number of their steps."""
    arch_weight_decay: float = Field(default=0.0, ge=0)
    """How strongly α and β are drawn towards zero."""
    validation_fraction: float = Field(default=0.2, gt=0, lt=1)
    """The share of the training images that α, β and the ranking of candidates use."""
    max_classes: int | None = Field(default=None, ge=2)
    """Search on this many of the first classes only."""
    candidates: int = Field(default=100, ge=1, le=1000)
    """How many networks within the budget are ranked. Pruning has at most one for each route."""

    finalists: int | None = added(None, ge=1, le=32)
    """How many of a supernet's best candidates train briefly. By default 4 detectors, or none."""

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
