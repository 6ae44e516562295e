"""All that differs between one thing that a network may be asked for and another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch import Tensor

from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Array
from densenas.core.storage.records import Document
from densenas.data.batches.augmentation import Augment
from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks.results import Answer, Scores, Trained

Network = Callable[[Tensor], Tensor]
# A task's own record of a network's answers for some images.
P = TypeVar("P")


class Task(ABC, Generic[P]):
    """Trainers, the search and quantisation pass a head's outputs and the labels on unopened."""

    # What a training stores: its result, and what the model got wrong.
    RESULT: ClassVar[type[Trained]]
    MISTAKES: ClassVar[type[Document]]
    # What it changes in each preset of a recipe.
    RECIPES: ClassVar[dict[str, dict[str, Any]]] = {}
    # Its kind of augmentation. If there is none, a trial decides.
    AUGMENT: ClassVar[Augment | None] = None
    # Heads differ in confidence, which a whole training evens out. Each counts at its best.
    OUTPUT_SCALES: ClassVar[tuple[float, ...]] = (1.0,)
    # How many times as long a side its inputs need as a classifier's do.
    DETAIL: ClassVar[int] = 1
    # How many of a supernet's best candidates are trained briefly to choose one.
    FINALISTS: ClassVar[int] = 1
    # A training shows about so many images or crops, unless the set is large.
    USUAL_IMAGES: ClassVar[int] = 20_000
    # Whether `each_defect` gives boxes, and not images.
    COUNTS_BOXES: ClassVar[bool] = False

    @abstractmethod
    def with_head(self, network: Architecture, data: Data) -> Architecture: ...

    @abstractmethod
    def head_weights(
        self, donor: Model, class_names: tuple[str, ...], is_tuned: bool
    ) -> dict[str, Tensor]:
        """What the new head starts from. A donor that `is_tuned` was trained by us."""

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """The mean over a batch. An unreadable image adds nothing."""

    @abstractmethod
    def divergence(self, outputs: Tensor, wanted: Tensor, softening: float = 1.0) -> Tensor:
        """How far the outputs lie from those of a teacher, or of the same network unchanged."""

    @abstractmethod
    def share_right(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A rough measure of one batch, to follow a search by."""

    @abstractmethod
    def points_lost(self, floats: Network, rounded: Network, validation: RankLoader) -> float:
        """What rounding to INT8 costs."""

    @abstractmethod
    def calibrated(
        self, model: Model, validation: RankLoader | None, counts: Indices
    ) -> tuple[Model, dict[str, Any]]:
        """With whatever is fitted after training, and the fields of its result that say so.

        `counts` has each class's training examples.
        """

    @abstractmethod
    def good_class(self, name: str | None, class_names: tuple[str, ...]) -> str | None:
        """What stands in an operating point, if the user gave that `name` for the good class."""

    @abstractmethod
    def defect_scores(self, outputs: Tensor, model: Any) -> Tensor:
        """From 0 to 1 for each image. The `model` has an operating point."""

    def usual_reject_from(self, model: Any, validation: P | None = None) -> float:
        """The threshold where no share of misses is asked for."""
        return 0.5

    def each_defect(
        self, predictions: P, of_images: Array, defective: Mask, good: int
    ) -> tuple[Array, Indices]:
        """The score from which each defect is found, and its row in the predictions.

        `of_images` has the images' defect scores. `good` is the good class's number, or -1.
        """
        return of_images[defective], np.flatnonzero(defective)

    @abstractmethod
    def percent_of_each(self, predictions: P, members: Sequence[Indices], classes: int) -> Array:
        """The main figure of each set of rows, or NaN where there is nothing to score."""

    @abstractmethod
    def predict(self, network: Network, loader: RankLoader, model: Any = None) -> P:
        """In float32, with each image counted once however many ranks there are.

        The `model` is that of the network, if it has been calibrated.
        """

    @abstractmethod
    def score(self, predictions: P, loader: RankLoader, class_names: tuple[str, ...]) -> Scores: ...

    def evaluate(
        self, network: Network, loader: RankLoader, class_names: tuple[str, ...]
    ) -> Scores:
        return self.score(self.predict(network, loader), loader, class_names)

    @abstractmethod
    def mistakes(self, predictions: P, images: Images, model: Model) -> Document: ...

    @abstractmethod
    def sheet(
        self, predictions: P, images: Images, class_names: tuple[str, ...]
    ) -> Iterator[Iterable[str | float]]:
        """A heading, and then the rows that list the predictions."""

    @abstractmethod
    def answer(
        self, model: Any, image: str, outputs: Tensor, size: tuple[int, int], top: int
    ) -> Answer:
        """For one image of that width and height."""

    @abstractmethod
    def no_answer(self, image: str, error: str) -> Answer: ...
