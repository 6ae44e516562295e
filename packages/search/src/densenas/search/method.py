"""All that differs between one method of search and another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.base import SearchSpace
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.conditions import BackendSettings
from densenas.latency.timer import Timer
from densenas.search.forecast import Forecast, Latency, Recipes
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


@dataclass(frozen=True)
class Sizing:
    """What a space is fitted to, before any table is built.

    `others` name the spaces that may take its place. A given `input_size` is the only one.
    `announce` is told of a space as soon as it is known how long a run in it would take.
    """

    others: Sequence[str]
    target_ms: tuple[float, float]
    input_size: InputSize
    backend: BackendSettings
    recipes: Recipes = field(default_factory=Recipes)
    announce: Callable[[str, Forecast], None] = lambda name, forecast: None


class Method(ABC, Generic[S]):
    # The preset that its settings come from, and its share of a whole run's time.
    PRESET: ClassVar[str]
    TIME_SHARE: ClassVar[float]

    def __init__(self, space: S) -> None:
        self.space = space

    @abstractmethod
    def space_for_budget(self, run: Run, sizing: Sizing) -> S:
        """The space at the input sizes that suit the budget, or another that suits it better."""

    @abstractmethod
    def forecast(self, run: Run, recipes: Recipes, latency_ms: Latency | None) -> Forecast:
        """Of all that follows the table. `latency_ms` may be asked about the space's networks."""

    def parent(self, run: Run) -> Model | None:
        """The weights that the search starts from."""
        return None

    @abstractmethod
    def steps(self, problem: Problem, in_time: bool) -> int:
        """The length of what it trains. `in_time` asks for no more than fit into the time limit."""

    @abstractmethod
    def fewest_steps(self, problem: Problem) -> float:
        """The least time in which a search pays, in steps of training its result."""

    @abstractmethod
    def search(self, problem: Problem, steps: int) -> Candidates | None:
        """Every rank takes part. The leading one stores the shared weights, and gets the result."""

    @abstractmethod
    def reopen(
        self, problem: Problem, steps: int, header: SupernetHeader, weights: dict[str, Tensor]
    ) -> Candidates:
        """Those of a finished search."""

    @abstractmethod
    def unsearched(self, problem: Problem) -> Candidates:
        """Ranked by their size, when there is no time to search."""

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
