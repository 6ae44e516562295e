"""All that differs between one method of search and another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.base import SearchSpace
from densenas.core.spaces.encoding import Choice, Encoding
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.latency.conditions import BackendSettings
from densenas.latency.tables.table import Table
from densenas.latency.timer import Timer
from densenas.search.comparison.records import Contender
from densenas.search.data.dataset import Data
from densenas.search.derivation.budget import Deriver
from densenas.search.derivation.pricing import Pricing
from densenas.search.derivation.ranking import CandidateRanker
from densenas.search.derivation.viterbi import likeliest
from densenas.search.engine.distributed import Distributed, RankFeed
from densenas.search.supernet.model import Supernet
from densenas.search.supernet.search_data import SearchData
from densenas.search.supernet.settings import SearchSettings
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.search.training.settings import TrainSettings

S = TypeVar("S", bound=SearchSpace)


@dataclass(frozen=True)
class Sizing:
    """What a space is fitted to, before any table is built.

    `others` name the spaces that may take its place. A given `input_size` is the only one.
    """

    others: Sequence[str]
    data: Data
    target_ms: tuple[float, float]
    input_size: InputSize
    backend: BackendSettings
    ranks: Distributed
    deadline_s: float | None = None


@dataclass(frozen=True)
class Setup:
    """What a search has settled by the time that it needs a supernet.

    `feeds` are shared among the ranks, and `feeds_alone` gives the same for one rank by itself.
    """

    split: SearchData
    pricing: Pricing
    target: tuple[float, float] | None
    feeds: tuple[RankFeed, RankFeed]
    feeds_alone: Callable[[], tuple[RankFeed, RankFeed]]
    device: str | None
    end_s: float | None

    def trainer_arguments(self, steps: int) -> tuple[Any, ...]:
        split, target = self.split, self.target
        costs = self.pricing.near(target and math.sqrt(target[0] * target[1]))
        return split.encoding, costs, self.feeds, split.settings, target, steps, likeliest


class Method(ABC, Generic[S]):
    # The preset that its settings come from, and its share of a whole run's time.
    PRESET: ClassVar[str]
    TIME_SHARE: ClassVar[float]
    # Whether its supernet's schedule grows to fill a time limit.
    FILLS_TIME: ClassVar[bool] = True
    RANKER: ClassVar[type[CandidateRanker]] = CandidateRanker
    DERIVER: ClassVar[type[Deriver]] = Deriver
    # The weights that a search which has begun starts from.
    start: Model | None = None

    def __init__(self, space: S) -> None:
        self.space = space

    @abstractmethod
    def space_for_budget(self, sizing: Sizing) -> S:
        """The space at the input sizes that suit the budget, or another that suits it better."""

    @abstractmethod
    def space_source(self, run: RunFolder) -> StrPath:
        """What `--space` takes to find it again. That may be a file which this writes."""

    def begin(
        self, run: RunFolder, settings: SearchSettings, photos: bool, force: bool
    ) -> SearchSettings:
        """Sets `start`, and gives the settings with the method's own defaults."""
        return settings

    @abstractmethod
    def trainer(self, setup: Setup, steps: int) -> SupernetTrainer: ...

    @abstractmethod
    def supernet(self, encoding: Encoding, settings: SearchSettings) -> Supernet:
        """One to load stored weights into."""

    @abstractmethod
    def fewest_steps(self, setup: Setup, training: TrainSettings) -> float:
        """The least time in which a search pays, in steps of training its result."""

    def unsearched_network(self, setup: Setup, choice: Choice) -> nn.Sequential:
        """With the weights of `start`, when there is no time to search."""
        return nn.Sequential()

    def time_teacher(self, run: RunFolder, table: Table, max_seconds: float) -> None:
        """So that a report can show what the budget cost."""
        return

    def inherited_model(
        self, run: RunFolder, architecture: Architecture, network: nn.Sequential
    ) -> Model | None:
        """What the training of a derived network starts from. None is from scratch."""
        return None

    @abstractmethod
    def contenders(
        self,
        run: RunFolder,
        found: Architecture,
        pricing: Pricing,
        randoms: int,
        seed: int,
        timer: Timer | None,
    ) -> list[Contender]:
        """The found network, and then its baselines. With a `timer`, those are fitted by timing."""
