"""Choosing a subnet by training the best of each input size for a few steps.

Inherited weights flatter a small input. Training mends what pruning did, and not what is unseen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from densenas.core.networks.model import Model
from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Choice
from densenas.data.batches.loader import Loader
from densenas.search.prune.subnets import Subnets
from densenas.search.select.halving import Entrant, successive_halving
from densenas.search.select.problem import Problem
from densenas.search.select.ranking import Ranker
from densenas.train.engine.distributed import RankLoader
from densenas.train.records import TrainSettings
from densenas.train.tasks.base import Network
from densenas.train.tasks.results import Scores
from densenas.train.teachers.distillation import Teacher
from densenas.train.teachers.predictor import Predictor
from densenas.train.trainer import taught_loss

# At the usual rate, so few steps would leave a network worse than they found it.
_LR, _BATCH, _SIZES = 1e-4, 16, 3
_FIRST_IMAGES, _VALIDATION_IMAGES = 96, 512
# The thinner network, on the larger input, has more left to mend. So that a short training ranks
# them as a whole one would, its loss is divided by this power of the pixels.
_PIXELS_POWER = 0.1


@dataclass
class FinalistRanker:
    """It judges on validation images, where the teacher's answers tell more than the few labels."""

    problem: Problem
    subnets: Subnets
    tuned: Model
    steps: int
    by_loss: Ranker
    _winner: Choice | None = None

    def best(self, candidates: list[Choice]) -> Choice:
        """Asked again, as for a winner that measured over its budget, it keeps the input size."""
        if winner := self._winner:
            on_route = [each for each in candidates if each.edges == winner.edges]
            at_size = [each for each in candidates if each.edges[0] == winner.edges[0]]
            candidates = on_route or at_size or candidates
        finalists = self._finalists(candidates)
        entrants = [*map(self._entrant, finalists)]
        self._winner = finalists[successive_halving(self.problem.run.task, entrants)]
        return self._winner

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, Scores | None]:
        return self.by_loss.inherited(choice)

    @cached_property
    def _recipe(self) -> TrainSettings:
        task = self.problem.run.task
        changes = {"lr": _LR, "batch_size": _BATCH, "feature_weight": 0}
        changes["seed"] = self.problem.settings.seed
        return TrainSettings.preset("distil", **task.RECIPES.get("distil", {}) | changes)

    @cached_property
    def _teacher(self) -> Teacher:
        problem = self.problem
        return Teacher(Predictor.of(self.tuned), problem.preprocessing, problem.run.ranks.alone)

    @cached_property
    def _validation(self) -> RankLoader:
        problem, images = self.problem, self.problem.run.data.test
        draw = images.balanced_sample if problem.settings.balance else images.sample
        some = draw(_VALIDATION_IMAGES)
        return Loader(some, problem.preprocessing, problem.run.ranks.alone)

    @cached_property
    def _wanted(self) -> list[Tensor]:
        """The labels and the teacher's outputs."""
        batches = [(y, self._teacher.answers(x).outputs) for x, y in self._validation.once()]
        return [*map(torch.cat, zip(*batches, strict=True))]

    def _least_loss(self, outputs: Tensor, labels: Tensor, answers: Tensor) -> float:
        task = self.problem.run.task
        return min(
            float(taught_loss(task, self._recipe, scale * outputs, labels, answers))
            for scale in task.OUTPUT_SCALES
        )

    @cached_property
    def _first_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        most = _FIRST_IMAGES // self.problem.run.task.DETAIL**2
        size = min(most, max(len(self._validation.images), 2))
        images, labels = next(self._validation.shuffled(size, 0))
        return images, labels, self._teacher.answers(images).outputs

    @torch.no_grad()
    def _finalists(self, candidates: Sequence[Choice]) -> list[Choice]:
        """The best of each input size with its inherited weights, for the best few sizes."""
        if len(candidates) == 1:
            return [*candidates]
        (images, *wanted), losses = self._first_batch, {}
        with Progress("Ranking candidates", len(candidates), "networks") as bar:
            for choice in candidates:
                losses[choice] = self._least_loss(self.subnets.run_choice(images, choice), *wanted)
                bar.update()
        best: dict[int, Choice] = {}
        for choice in sorted(losses, key=losses.__getitem__):
            best.setdefault(choice.edges[0], choice)
        return [*best.values()][:_SIZES]

    def _entrant(self, choice: Choice) -> Entrant:
        architecture = self.subnets.encoding.architecture(choice)

        def judge(network: Network) -> float:
            outputs = [network(self.subnets.sized(x, choice)) for x, _ in self._validation.once()]
            loss = self._least_loss(torch.cat(outputs), *self._wanted)
            return float(-loss / math.prod(architecture.input_size) ** _PIXELS_POWER)

        weights, loader = self.subnets.inherit(choice).state_dict(), self.problem.loaders_alone[0]
        return Entrant(
            architecture, loader, self._recipe, self.steps, judge, weights, self._teacher
        )
