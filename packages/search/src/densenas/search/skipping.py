"""Giving a search's time to the training, when it is too short for a search to pay."""

from dataclasses import dataclass, replace

from torch import nn

from densenas.core.layout import Layout
from densenas.core.model import Model, Preprocessing
from densenas.core.run import RunFolder
from densenas.search.derivation.budget import Deriver
from densenas.search.derivation.pricing import Pricing
from densenas.search.derivation.records import SearchResult
from densenas.search.derivation.unsearched import SizeRanker, by_size
from densenas.search.engine.distributed import RankFeed
from densenas.search.engine.schedule import steps_that_fit, wanted_steps
from densenas.search.supernet.preparing import part_of
from densenas.search.supernet.search_data import SearchData
from densenas.search.training.settings import TrainSettings
from densenas.search.training.trainer import Training

# The least that a search needs, in steps of training its result: from scratch, and for each step
# of its parent's fine-tuning.
_FEWEST_STEPS, _STEPS_PER_TEACHERS = 200, 1.5
_CANDIDATES = 10
_SKIPPED = (
    "There was too little time to search, so all of it went to training the largest network that "
    "fits the budget. Repeat the command with more --max-minutes to search."
)


@dataclass
class Shortcut:
    """`parent` is the pretrained network of the space, if it has one."""

    split: SearchData
    pricing: Pricing
    target: float
    margin_percent: float
    parent: Model | None

    @property
    def _layout(self) -> Layout:
        return self.split.layout

    def is_better(self, feed: RankFeed, end_s: float) -> bool:
        """Whether a search that must end by then would be a token one."""
        ranker = SizeRanker(self._layout, lambda choice: nn.Sequential())
        deriver = Deriver(by_size(self.pricing.layout), self.pricing, ranker, _CANDIDATES, False)
        network = deriver.derive(self.target, self.margin_percent)[0].architecture
        network, settings = (
            network.replace(classes=len(self.split.class_names)),
            self.split.settings,
        )
        shared = settings.model_dump(include={"epochs", "steps", "batch_size", "accumulate"})
        recipe = TrainSettings.preset("pretrained", **shared)
        needed: float = min(_FEWEST_STEPS, wanted_steps(settings, feed))
        if self.parent:
            needed = _STEPS_PER_TEACHERS * wanted_steps(recipe, feed)
        fitting = steps_that_fit(lambda n: Training(network, feed, recipe, n), feed.ranks, end_s)
        return fitting < needed

    def take(
        self,
        run: RunFolder,
        feed: RankFeed,
        preprocessing: Preprocessing,
        measuring: bool,
        deadline_s: float | None,
    ) -> SearchResult:
        """Writes what a search would, apart from its supernet."""
        parent = self.parent
        ranker = SizeRanker(
            self._layout,
            lambda choice: (
                part_of(self._layout, parent, choice, feed) if parent else nn.Sequential()
            ),
        )
        deriver = Deriver(
            by_size(self.pricing.layout), self.pricing, ranker, _CANDIDATES, measuring, deadline_s
        )
        derived, _, network = deriver.derive(self.target, self.margin_percent)
        if parent:
            replace(
                parent,
                architecture=derived.architecture.replace(classes=len(self.split.class_names)),
                class_names=self.split.class_names,
                preprocessing=preprocessing.replace(input_size=derived.architecture.input_size),
                network=network,
            ).save(run.initial)
        derived = derived.replace(warnings=(_SKIPPED, *derived.warnings))
        result = SearchResult(**dict(derived), supernet_top1=None, history=())
        result.save_in(run)
        return result
