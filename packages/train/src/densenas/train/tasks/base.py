"""All that differs between one thing that a network may be asked for and another."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks.scores import Evaluation, Predictions

Network = Callable[[Tensor], Tensor]


class Task(ABC):
    """Trainers, the search and quantisation pass a head's outputs and the labels on unopened."""

    @abstractmethod
    def with_head(self, network: Architecture, class_names: tuple[str, ...]) -> Architecture: ...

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
    def calibrated(self, model: Model, validation: RankLoader) -> Model:
        """With whatever is fitted after training."""

    @abstractmethod
    def predict(self, network: Network, loader: RankLoader, temperature: float = 1) -> Predictions:
        """In float32, with each image counted once however many ranks there are."""

    @abstractmethod
    def score(
        self, predictions: Predictions, loader: RankLoader, class_names: tuple[str, ...]
    ) -> Evaluation: ...

    def evaluate(
        self, network: Network, loader: RankLoader, class_names: tuple[str, ...]
    ) -> Evaluation:
        return self.score(self.predict(network, loader), loader, class_names)
