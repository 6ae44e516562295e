"""The images that a supernet is trained and validated on."""

from densenas.core.networks.model import Model
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.search.data.dataset import Data, DataRecord
from densenas.search.data.feed import Feed
from densenas.search.data.seen import Seen
from densenas.search.data.validation import split_for_search
from densenas.search.engine.distributed import Distributed, RankFeed
from densenas.search.supernet.settings import SearchSettings


class SearchData:
    """The classes that are searched on, with their training images split in two.

    `started` is what the search stored about them, if it has begun. `parent` has the weights that
    it starts from.
    """

    def __init__(
        self,
        data: Data,
        space: AnySpace,
        settings: SearchSettings,
        started: DataRecord | None = None,
        parent: Model | None = None,
    ) -> None:
        self.pixel_range = data.pixel_range
        # The first release did not look for copies, and its searches keep their split.
        by_copies = started is None or started.content_fingerprint is not None
        data = data.first_classes(settings.max_classes) if settings.max_classes else data
        self.settings, self.class_names = settings, data.class_names
        self.encoding = Encoding(space.adapt(classes=len(data.class_names)))
        self.by_groups, fraction = data.by_groups, settings.validation_fraction
        seen = Seen.stored(parent.trained_on, parent.training_set) if parent else None
        self.training, self.validation = (
            split_for_search(data.train, fraction, seen)
            if data.by_groups
            else data.train.split(fraction, settings.seed, by_copies)
        )

    def feeds(self, preprocessing: Preprocessing, ranks: Distributed) -> tuple[RankFeed, RankFeed]:
        settings = self.settings
        return (
            Feed(self.training, preprocessing, ranks, settings.augmentation, settings.balance),
            Feed(self.validation, preprocessing, ranks, balance=settings.balance),
        )
