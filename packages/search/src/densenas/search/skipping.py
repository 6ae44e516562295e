"""Giving a search's time to the training, when it is too short for a search to pay."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.encoding import Choice
from densenas.core.storage.run_folder import RunFolder
from densenas.search.derivation.records import Derived, SearchResult
from densenas.search.derivation.unsearched import SizeRanker, by_size
from densenas.search.engine.schedule import steps_that_fit
from densenas.search.methods.base import Method, Setup
from densenas.search.training.settings import TrainSettings
from densenas.search.training.trainer import Trainer

_CANDIDATES = 10
_SKIPPED = (
    "There was too little time to search, so all of it went to training the largest network that "
    "fits the budget. Repeat the command with more --max-minutes to search."
)


@dataclass
class Shortcut:
    method: Method[Any]
    setup: Setup
    target: float
    margin_percent: float

    def _derive(
        self,
        network_for: Callable[[Choice], nn.Sequential],
        measuring: bool,
        deadline_s: float | None,
    ) -> tuple[Derived, nn.Sequential]:
        pricing, ranker = self.setup.pricing, SizeRanker(self.setup.split.encoding, network_for)
        deriver = self.method.DERIVER(
            by_size(pricing.encoding), pricing, ranker, _CANDIDATES, measuring, deadline_s
        )
        return deriver.derive(self.target, self.margin_percent)[::2]

    def is_better(self, end_s: float) -> bool:
        """Whether a search that must end by then would be a token one."""
        split, feed = self.setup.split, self.setup.feeds[0]
        derived, _ = self._derive(lambda choice: nn.Sequential(), False, None)
        network = derived.architecture.replace(classes=len(split.class_names))
        shared = split.settings.model_dump(include={"epochs", "steps", "batch_size", "accumulate"})
        recipe = TrainSettings.preset("pretrained", **shared)
        fewest = self.method.fewest_steps(self.setup, recipe)
        trainer = partial(Trainer, network, feed, recipe)
        return steps_that_fit(trainer, feed.ranks, end_s, fewest) < fewest

    def take(
        self,
        run: RunFolder,
        preprocessing: Preprocessing,
        measuring: bool,
        deadline_s: float | None,
    ) -> SearchResult:
        """Writes what a search would, apart from its supernet."""
        network_for, names = (
            partial(self.method.unsearched_network, self.setup),
            self.setup.split.class_names,
        )
        derived, network = self._derive(network_for, measuring, deadline_s)
        if start := self.method.start:
            replace(
                start,
                architecture=derived.architecture.replace(classes=len(names)),
                class_names=names,
                preprocessing=preprocessing.replace(input_size=derived.architecture.input_size),
                network=network,
            ).save(run.initial)
        derived = derived.replace(warnings=(_SKIPPED, *derived.warnings))
        result = SearchResult(**dict(derived), supernet_top1=None, history=())
        result.save_in(run)
        return result
