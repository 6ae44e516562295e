"""Choosing among a parent's parts by training the best of each input size for a few steps.

Inherited weights flatter a small input. Training mends what pruning did, and not what is unseen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn

from densenas.core.networks.model import Model
from densenas.core.networks.modules import recompute_norm_statistics
from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Choice
from densenas.data.loader import Loader
from densenas.search.prune.parts import Parts
from densenas.search.select.problem import Problem
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.inference import fixed_network
from densenas.train.engine.optimizer import WeightOptimizer
from densenas.train.records import TrainSettings
from densenas.train.tasks.results import Scores
from densenas.train.teachers.classifier import Classifier
from densenas.train.teachers.distillation import Teacher
from densenas.train.trainer import taught_loss

# At the usual rate, so few steps would leave a network worse than they found it.
_LR, _BATCH = 1e-4, 16
_SCREENING_IMAGES, _VALIDATION_IMAGES, _NORM_BATCHES = 96, 512, 12
# The thinner network, on the larger input, has more left to mend. So that a short training ranks
# them as a whole one would, its loss is divided by this power of the pixels.
_PIXELS_POWER = 0.1


@dataclass(frozen=True)
class Trial:
    """`loss` is that of its training, and `losses` are on the labels alone, batch by batch."""

    choice: Choice
    loss: float
    scores: Scores
    losses: tuple[float, ...]


@dataclass
class Trials:
    """All are on validation images. The teacher's answers tell far more than so few labels do."""

    problem: Problem
    parts: Parts
    tuned: Model
    steps: int

    @cached_property
    def _recipe(self) -> TrainSettings:
        task = self.problem.run.task
        changes = {"lr": _LR, "batch_size": _BATCH // task.DETAIL**2}
        return TrainSettings.preset("distil", **task.RECIPES.get("distil", {}) | changes)

    @cached_property
    def _teacher(self) -> Teacher:
        problem = self.problem
        return Teacher(Classifier.of(self.tuned), problem.preprocessing, problem.run.ranks.alone)

    @cached_property
    def _validation(self) -> RankLoader:
        problem, images = self.problem, self.problem.run.data.test
        draw = images.balanced_sample if problem.settings.balance else images.sample
        some = draw(_VALIDATION_IMAGES)
        return Loader(some, problem.preprocessing, problem.run.ranks.alone)

    @cached_property
    def _wanted(self) -> list[tuple[Tensor, Tensor]]:
        """The labels and the teacher's outputs, for each batch."""
        return [(y, self._teacher.answers(x).outputs) for x, y in self._validation.once()]

    def _loss(self, outputs: Tensor, labels: Tensor, answers: Tensor) -> Tensor:
        return taught_loss(self.problem.run.task, self._recipe, outputs, labels, answers)

    def _least_loss(self, outputs: Tensor, labels: Tensor, answers: Tensor) -> float:
        return min(
            float(self._loss(scale * outputs, labels, answers))
            for scale in self.problem.run.task.OUTPUT_SCALES
        )

    @cached_property
    def _screening(self) -> tuple[Tensor, Tensor, Tensor]:
        most = _SCREENING_IMAGES // self.problem.run.task.DETAIL**2
        size = min(most, max(len(self._validation.images), 2))
        images, labels = next(self._validation.shuffled(size, 0))
        return images, labels, self._teacher.answers(images).outputs

    @torch.no_grad()
    def finalists(self, candidates: Sequence[Choice], sizes: int) -> list[Choice]:
        """The best of each input size with its inherited weights, for the best `sizes` of them."""
        if len(candidates) == 1:
            return [*candidates]
        (images, *wanted), losses = self._screening, {}
        with Progress("Ranking candidates", len(candidates), "networks") as bar:
            for choice in candidates:
                losses[choice] = self._least_loss(self.parts.run_choice(images, choice), *wanted)
                bar.update()
        best: dict[int, Choice] = {}
        for choice in sorted(losses, key=losses.__getitem__):
            best.setdefault(choice.edges[0], choice)
        return [*best.values()][:sizes]

    def _trained(self, choices: Sequence[Choice]) -> list[nn.Sequential]:
        """Side by side, so that each batch is decoded, and answered by the teacher, only once."""
        loader, sized = self.problem.loaders_alone[0], self.parts.sized
        networks = [loader.ranks.place(self.parts.inherit(choice)) for choice in choices]

        def objective(images: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
            return self._loss(outputs, labels, answers)

        optimizers = [
            WeightOptimizer(each, self._recipe, loader.ranks, objective) for each in networks
        ]
        batches = loader.for_training(
            self._recipe.batch_size, self.problem.settings.seed + 4, self.steps
        )
        with Progress("Training the best of each size", self.steps, "steps") as bar:
            for step, (images, labels) in enumerate(batches):
                answers, lr = (
                    self._teacher.answers(images).outputs,
                    self._recipe.lr_at(step, self.steps),
                )
                inputs = {
                    edge: sized(images, c) for edge, c in {c.edges[0]: c for c in choices}.items()
                }
                for choice, network, optimizer in zip(choices, networks, optimizers, strict=True):
                    optimizer.step(network, (inputs[choice.edges[0]], labels), lr)
                bar.update()
        images_for_norms = [*islice(loader.for_norms(self._recipe.batch_size, 0), _NORM_BATCHES)]
        for choice, network in zip(choices, networks, strict=True):
            recompute_norm_statistics(network, (sized(x, choice) for x in images_for_norms))
        return networks

    def _scored(self, choice: Choice, network: Callable[[Tensor], Tensor]) -> Trial:
        run, outputs = self.problem.run, []

        def recorded(images: Tensor) -> Tensor:
            outputs.append(network(self.parts.sized(images, choice)))
            return outputs[-1]

        scores = run.task.evaluate(recorded, self._validation, run.data.class_names)
        labels = [each for each, _ in self._wanted]
        on_labels = (
            tuple(float(run.task.loss(scale * z, y)) for z, y in zip(outputs, labels, strict=True))
            for scale in self.problem.run.task.OUTPUT_SCALES
        )
        loss = self._least_loss(
            torch.cat(outputs), *map(torch.cat, zip(*self._wanted, strict=True))
        )
        return Trial(choice, loss, scores, min(on_labels, key=sum))

    def best_of_each(self, groups: Sequence[Sequence[Choice]]) -> list[Trial]:
        choices, trials = [*dict.fromkeys(choice for group in groups for choice in group)], {}
        networks, ranks = self._trained(choices), self._validation.ranks
        with Progress("Scoring them", len(choices), "networks") as bar:
            for choice, network in zip(choices, networks, strict=True):
                whole = self.parts.encoding.architecture(choice).whole
                trials[choice] = self._scored(choice, fixed_network(whole, network, ranks))
                bar.update()
        return [min((trials[c] for c in group), key=self._expected_loss) for group in groups]

    def _expected_loss(self, trial: Trial) -> float:
        pixels = math.prod(self.parts.encoding.architecture(trial.choice).input_size)
        return float(trial.loss / pixels**_PIXELS_POWER)
