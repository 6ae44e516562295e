"""All that differs between one method of search and another."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.base import SearchSpace
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.timer import Timer
from densenas.search.outline import Brief, Outline, Scout
from densenas.search.records import Contender, SupernetHeader
from densenas.search.select.candidates import Candidates
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem
from densenas.train.run import Run

S = TypeVar("S", bound=SearchSpace)
# How far a baseline's cost may be from the found network's.
TOLERANCE = 0.025
_MEASURE_SECONDS = 2.0


def measured_alone_ms(timer: Timer | None, network: Architecture) -> float | None:
    return timer.time_ms(network.shipped, _MEASURE_SECONDS) if timer else None


class Method(ABC, Generic[S]):
    # The preset that its settings come from, and what a plan calls the steps of its search.
    PRESET: ClassVar[str]
    STAGE: ClassVar[str]

    def __init__(self, space: S) -> None:
        self.space = space

    @abstractmethod
    def outlines(self, brief: Brief) -> Iterator[Outline]:
        """The runs that suit the budget. Each is better than the one before, and takes longer."""

    @abstractmethod
    def scouts(self, brief: Brief) -> list[Scout]:
        """For a detector with a target: the shapes of this space that are worth trying."""

    def parent(self, run: Run) -> Model | None:
        """The weights that the search starts from."""
        return None

    @abstractmethod
    def steps(self, problem: Problem, usual: bool) -> int:
        """The length of what it trains. The `usual` one is that of its recipe alone."""

    @abstractmethod
    def search(self, problem: Problem, steps: int) -> Candidates | None:
        """Every rank takes part. The leading one stores the shared weights, and gets the result."""

    @abstractmethod
    def reopen(
        self, problem: Problem, steps: int, header: SupernetHeader, weights: dict[str, Tensor]
    ) -> Candidates:
        """Those of a finished search."""

    def whole(self, problem: Problem) -> Candidates:
        """The parent as it is, at each input size."""
        raise NotImplementedError

    def prepare(self, problem: Problem, tuned: Model) -> None:
        """Store the shared weights that a run which only fine-tuned its parent has not made."""
        raise NotImplementedError

    @abstractmethod
    def contenders(
        self,
        run: RunFolder,
        found: Architecture,
        cost_model: CostModel,
        randoms: int,
        seed: int,
        timer: Timer | None,
    ) -> list[Contender]:
        """The found network, and then its baselines. With a `timer`, those are fitted by timing."""
