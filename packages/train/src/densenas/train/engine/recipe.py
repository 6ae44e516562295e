"""How weights are trained: the settings that a search and a training share."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from densenas.core.errors import DensenasError
from densenas.core.storage.records import Record, added
from densenas.data.batches.augmentation import CROP_FRACTION, Augment, Augmentation, Mirror

# These are chosen once for the images at hand, so they go wherever a run's network goes.
IMAGE_SETTINGS = frozenset({"augment", "mirror", "crop_fraction", "balance", "effort"})
# A stage that has begun keeps these, although another machine or release might choose others.
SETTLED_ONCE = IMAGE_SETTINGS | {"batch_size"}
# Each of these sets a schedule's length.
LENGTHS, TIME_LIMIT = frozenset({"epochs", "steps"}), "max_minutes"
# A CPU's time goes with the images, and the same images teach more in twice as many steps.
_ON_CPU = {"batch_size": 16, "usual_length": (1200, 4, 30)}
# Under this name, a task's changes to the presets have its own values for those two.
CPU = "on a CPU"
EFFORTS = {"quick": 0.4, "normal": 1, "thorough": 4}


class Recipe(Record):
    """How weights are trained. Batch sizes are totals over all ranks and accumulated parts."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]]
    # The default schedule from scratch: this many steps, in whole epochs within these bounds.
    DEFAULT_LENGTH: ClassVar[tuple[int, int, int]]

    epochs: int | None = Field(default=None, ge=1)
    """Passes over the training images. By default, their number follows the size of the data."""
    steps: int | None = Field(default=None, ge=1)
    """The length of the schedule in steps. It wins over `epochs`."""
    usual_length: tuple[PositiveInt, NonNegativeInt, PositiveInt] | None = added(None)
    """Without either: this many steps, in whole epochs from the second number to the third.

    If the second is 0, the last epoch need not be whole.
    """
    effort: Literal["quick", "normal", "thorough"] | None = added(None)
    """Makes that usual length 0.4, 1 or 4 times as long."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Fit the schedule into this time. `epochs` or `steps` are then upper limits."""
    batch_size: int = Field(default=64, ge=2)
    """Images in one step."""
    accumulate: int = Field(default=1, ge=1)
    """The parts that each rank splits its share of a batch into, to save memory."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """The optimiser."""
    lr: float = Field(default=0.25, gt=0)
    """The peak learning rate."""
    classifier_lr_scale: float = Field(default=1.0, gt=0)
    """How many times the learning rate the classifier gets, or a detector's neck and head."""
    norm_lr_scale: float = Field(default=1.0, gt=0)
    """How many times the learning rate the norms and biases get, unless they decay."""
    weight_rms: float | None = Field(default=None, gt=0)
    """The size of weights that `lr` is meant for. Larger ones get a higher rate, in proportion."""
    final_lr: float = Field(default=0.0, ge=0)
    """The learning rate that the cosine ends at."""
    warmup_fraction: float = Field(default=0.05, ge=0, lt=1)
    """The share of the steps over which the learning rate rises to its peak."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum, or AdamW's β₁."""
    nesterov: bool = True
    """Whether SGD uses Nesterov's momentum."""
    weight_decay: float = Field(default=1e-4, ge=0)
    """How strongly weights are drawn towards zero."""
    decay_norms: bool = False
    """Whether biases and the norms' scales decay too."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The probability that the loss spreads evenly over all classes."""
    clip_norm: float | None = Field(default=5.0, gt=0)
    """The largest norm that a gradient may have. None leaves gradients as they are."""
    augment: Augment | Literal["auto"] = "auto"
    """How training images are cropped or shifted. With `auto`, a short trial decides."""
    mirror: Mirror | None = added(None)
    """How they are mirrored. By default the trial decides, or else it is from left to right."""
    crop_fraction: float | None = added(None, ge=0, le=1)
    """The network sees only this share of the frame's centre. By default, or at 0, it sees all."""
    balance: bool = False
    """Draw every class equally often."""
    mixed_precision: bool = True
    """Train in half precision on a GPU that has tensor cores, if that keeps the answers."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the initial weights, the order of the images and every other random draw."""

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

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were chosen, and not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def replace(self, **changes: object) -> Self:
        return self.parse({**self.given, **changes}, type(self).__name__)

    @property
    def has_a_length(self) -> bool:
        """Whether the user has said how long it is to be."""
        return any((self.effort, self.epochs, self.steps, self.max_minutes, self.usual_length))

    def in_share_of_time(self, share: float) -> Self:
        return self.replace(max_minutes=self.max_minutes and share * self.max_minutes)

    def has_more_time_than(self, other: "Recipe") -> bool:
        return (self.max_minutes or math.inf) > (other.max_minutes or math.inf)

    def values_of(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def resolved(
        self,
        begun: Mapping[str, Any] | None = None,
        earlier: Mapping[str, Any] | None = None,
        preset: str = "default",
        photos: bool = True,
        on_one_cpu: bool = False,
        of_task: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Self:
        """What was given, then what a stage has `begun` with, then `earlier` ones, then the preset.

        Asking for SGD turns a preset for AdamW off. Tiny images are not `photos`: their edges
        differ from a pretrained network's, so no layer is frozen. `of_task` has a task's changes to
        each preset.
        """
        given = {k: v for k, v in self.given.items() if v is not None or k not in IMAGE_SETTINGS}
        if begun and given.get("augment") == "auto":  # It needs no second trial.
            del given["augment"]
        values = {**(earlier or {}), **(begun or {})}
        if given.get("augment") in ("none", "auto"):
            values.pop("mirror", None)
        values, usual = values | given, dict(self.PRESETS.get(preset, {}))
        changes = {**(of_task or {}).get(preset, {})}
        if values.get("optimizer") == "sgd" and (usual | changes).get("optimizer") == "adamw":
            usual, changes = {}, {}
        if not photos:
            usual.pop("frozen_reduction", None)
        if usual.get("optimizer") == "adamw":
            on_cpu = (of_task or {}).get(CPU, _ON_CPU)
            if on_one_cpu and not values.get("steps") and values.get("accumulate", 1) == 1:
                usual["batch_size"] = on_cpu["batch_size"]
            if (
                "usual_length" in usual | changes
                and (usual | values)["batch_size"] == on_cpu["batch_size"]
            ):
                changes["usual_length"] = on_cpu["usual_length"]
        return self.parse(usual | changes | values, "Settings")

    def completed(self) -> Self:
        """With the mirroring and the crop that `augment` implies, where none is chosen."""
        implied = CROP_FRACTION if self.augment == "paper" else 0
        return self.replace(
            mirror=self.augmentation.mirror,
            crop_fraction=implied if self.crop_fraction is None else self.crop_fraction,
        )

    @property
    def augmentation(self) -> Augmentation:
        kind = "light" if self.augment == "auto" else self.augment
        mirror = self.mirror or ("none" if kind == "none" else "left-right")
        return Augmentation(kind, mirror, whole_frame=not self.crop_fraction)

    def total_steps(self, steps_per_epoch: int) -> int:
        usual, times = self.usual_length or self.DEFAULT_LENGTH, EFFORTS[self.effort or "normal"]
        steps, fewest, most = (math.ceil(times * count) for count in usual)
        if fewest:
            steps = max(math.ceil(steps / steps_per_epoch), fewest) * steps_per_epoch
        given = self.steps or (self.epochs and self.epochs * steps_per_epoch)
        return given or min(steps, most * steps_per_epoch)

    def lr_at(self, step: int, total_steps: int) -> float:
        """A linear warm-up, then a cosine."""
        warmup = int(self.warmup_fraction * total_steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / (total_steps - warmup)
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * done)) / 2


PAPER_OPTIMIZER = {
    "optimizer": "sgd",
    "warmup_fraction": 0.0,
    "nesterov": False,
    "weight_decay": 4e-5,
    "decay_norms": True,
    "clip_norm": None,
    "augment": "paper",
}


PRETRAINED_OPTIMIZER = {
    "optimizer": "adamw",
    "batch_size": 32,
    "lr": 3e-4,
    "classifier_lr_scale": 6.0,
    "norm_lr_scale": 10.0,
    "weight_rms": 0.03,
    "warmup_fraction": 0.1,
    "weight_decay": 0.01,
}
