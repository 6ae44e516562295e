"""What a method is told when a run is planned, and what it proposes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from densenas.core.graphs.quantization import Int8Form
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Record
from densenas.data.batches.box_decoder import BoxDecoder
from densenas.data.sources import has_photos
from densenas.search.settings import SearchSettings
from densenas.train.engine.recipe import Recipe
from densenas.train.records import TrainSettings
from densenas.train.run import Run


class Length(Record):
    """A training's `steps`, those that its recipe asks for, and the time of one."""

    steps: int
    usual_steps: int
    batch_size: int
    step_s: float

    @classmethod
    def of(cls, recipe: Recipe, images: float, image_s: float) -> "Length":
        """For so many training images, each of which takes that long."""
        size = recipe.batch_size
        steps = recipe.total_steps(max(1, int(images) // size))
        return cls(steps=steps, usual_steps=steps, batch_size=size, step_s=size * image_s)

    @property
    def total_s(self) -> float:
        return self.steps * self.step_s

    @property
    def other_steps(self) -> int | None:
        """None if the recipe's own hold. The stage counts those from the images that it gets."""
        return None if self.steps == self.usual_steps else self.steps


@dataclass(frozen=True)
class Brief:
    """The flags, the images and the two devices. Nothing else goes into a plan.

    `latency_ms` is that of the target device. `image_s` is the time to train on one image here.
    """

    run: Run
    latency_ms: Callable[[Architecture], float]
    image_s: Callable[[Architecture], float]
    searching: SearchSettings = field(default_factory=SearchSettings)
    training: TrainSettings = field(default_factory=TrainSettings)
    # The names of the spaces that may take the place of the first.
    others: Sequence[str] = ()
    input_size: InputSize = None
    int8_form: Int8Form | None = None
    # A network surely meets the budget if it takes no more than this share of it.
    sure_share: float = 0.85
    has_table: bool = False
    inspects: bool = False

    @property
    def has_photos(self) -> bool:
        return has_photos(self.run.data)

    def training_s(self, network: Architecture) -> float:
        """For each image. A detector sees a crop of it, and in the closing steps a larger one."""
        crop = self.run.data.train.crop_size(size := network.input_size)
        larger = math.prod(min(2, whole / side) for whole, side in zip(size, crop, strict=True))
        share = BoxDecoder.CLOSING_SHARE
        return (1 - share + share * larger) * self.image_s(network.replace(input_size=crop))


@dataclass(frozen=True, eq=False)
class Scout:
    """A network within the budget, which shows in a brief training what its space can do."""

    space: AnySpace
    network: Architecture

    def __str__(self) -> str:
        (height, width), stride = self.network.input_size, self.network.finest_stride
        name = self.space.parent_name or "one from scratch"
        return f"{name}, at {height}x{width} px and stride {stride}"


@dataclass(frozen=True)
class Outline:
    """A run at its usual length. `ranking_s` is the time from the search's steps to its winner.

    A run without a `search` fine-tunes a whole parent. `subnets` is then the space that other
    networks can be derived from.
    """

    space: AnySpace
    search: Length | None
    training: Length
    ranking_s: float = 0.0
    subnets: AnySpace | None = None

    @property
    def trainings_s(self) -> float:
        return self.training.total_s + (self.search.total_s if self.search else 0)
