"""What a search has settled before any method starts."""

from dataclasses import dataclass
from functools import cached_property

from densenas.core.networks.model import Model
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.encoding import Encoding
from densenas.data.batches.loader import Loader
from densenas.data.files.depth import FULL_16_BITS
from densenas.data.sets.dataset import Data
from densenas.data.sets.leakage import Seen
from densenas.data.sets.settings import ReadingSettings
from densenas.data.sets.validation import split_for_search
from densenas.search.select.cost_model import CostModel
from densenas.search.settings import SearchSettings
from densenas.train.engine.distributed import Distributed, RankLoader
from densenas.train.run import Run


def searched_data(
    data: Data, settings: SearchSettings, parent: Model | None, marks: str | None = None
) -> Data:
    """The classes that are searched on. Validation images take the place of the test images."""
    reading = ReadingSettings(pixel_range=data.pixel_range or FULL_16_BITS)
    data = data.first_classes(settings.max_classes) if settings.max_classes else data
    seen = Seen.stored(parent.trained_on, parent.training_set) if parent else None
    sides = split_for_search(data.train, settings.validation_fraction, settings.seed, seen, marks)
    return Data(*sides, data.class_names, reading=reading)


@dataclass(frozen=True)
class Problem:
    """The data of `run` is `searched_data`. `target` is a range of costs, or None under a fixed λ.

    `parent` has the weights that the search starts from, if any. `measuring` says that the table's
    device is at hand, and is to be used.
    """

    run: Run
    settings: SearchSettings
    cost_model: CostModel
    target: tuple[float, float] | None
    preprocessing: Preprocessing
    parent: Model | None
    measuring: bool

    @cached_property
    def encoding(self) -> Encoding:
        """With a head for the searched classes. The cost model's has that of the table."""
        return Encoding(
            self.cost_model.encoding.space.adapt(classes=len(self.run.data.class_names))
        )

    @cached_property
    def loaders(self) -> tuple[RankLoader, RankLoader]:
        """Of the training and the validation images, shared among the ranks."""
        return self._loaders(self.run.ranks)

    @cached_property
    def loaders_alone(self) -> tuple[RankLoader, RankLoader]:
        """The same, for one rank by itself."""
        return self.loaders if self.run.ranks.size == 1 else self._loaders(self.run.ranks.alone)

    def _loaders(self, ranks: Distributed) -> tuple[RankLoader, RankLoader]:
        data, settings, how = self.run.data, self.settings, self.preprocessing
        # A detector's norms see crops in training, and so they must in the search's validation.
        crops = settings.augmentation if self.run.task.AUGMENT else None
        return (
            Loader(data.train, how, ranks, settings.augmentation, settings.balance),
            Loader(data.test, how, ranks, crops, settings.balance),
        )
