"""Choosing among candidates: by their validation loss under shared weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import nn

from densenas.core.networks.modules import recompute_norm_statistics
from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Choice
from densenas.data.batches.loader import evaluation_batch_size
from densenas.search.select.problem import Problem
from densenas.search.shared_weights import SharedNetwork
from densenas.train.tasks.results import Scores

_SURVIVORS = 1 / 3
_NORM_BATCHES = 8


class Ranker(Protocol):
    def best(self, candidates: list[Choice]) -> Choice: ...

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, Scores | None]:
        """The network with the weights that it starts from, and their validation scores."""


@dataclass
class LossRanker:
    """`allowed_batches` gives the work that it may do, from the batch size and the candidates.

    Each candidate counts at the best of the `output_scales`, and `penalty` is added to its loss.
    """

    problem: Problem
    network: SharedNetwork
    allowed_batches: Callable[[int, int], float]
    least_batch: int = 1
    output_scales: tuple[float, ...] = (1.0,)
    penalty: Callable[[Choice], float] = lambda choice: 0.0

    @property
    def batch_size(self) -> int:
        return max(evaluation_batch_size(self.network.encoding.space.input_size), self.least_batch)

    @torch.no_grad()
    def best(self, candidates: list[Choice]) -> Choice:
        """Successive halving: all see the same few batches, and the better third sees more.

        Norms use each batch's own statistics, so they are those of the candidate.
        """
        task, validation = self.problem.run.task, self.problem.loaders_alone[1]
        size = min(self.batch_size, max(len(validation.images), 2))
        allowed, scales = self.allowed_batches(size, len(candidates)), self.output_scales
        rounds = max(1, math.ceil(math.log(len(candidates), 1 / _SURVIVORS)) - 1)
        # A very short search cannot afford them all, and keeps the likeliest.
        alive = list(range(min(len(candidates), max(2, int(allowed / rounds)))))
        losses, batches = np.zeros((len(candidates), len(scales))), validation.shuffled(size, 0)
        penalties = np.array([*map(self.penalty, candidates)])[:, None]
        unseen = validation.steps_per_epoch(size)
        with Progress("Ranking candidates", rounds, "rounds") as bar:
            for _ in range(rounds):
                count = min(max(1, int(allowed / rounds / len(alive))), unseen)
                unseen -= count
                for images, labels in islice(batches, count if len(alive) > 1 else 0):
                    outputs = (self.network.run_choice(images, candidates[n]) for n in alive)
                    each = torch.stack(
                        [task.loss(s * own, labels) for own in outputs for s in scales]
                    )
                    losses[alive] += each.view(len(alive), -1).cpu().numpy() + penalties[alive]
                alive.sort(key=lambda index: losses[index].min())
                alive = alive[: math.ceil(_SURVIVORS * len(alive))]
                bar.update()
        return candidates[alive[0]]

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, Scores]:
        """On the whole validation split, with norm statistics from training images."""
        training, validation = self.problem.loaders_alone
        network = training.ranks.place(self.network.inherit(choice))
        sized = partial(self.network.sized, choice=choice)
        batches = islice(training.shuffled(self.batch_size, 0), _NORM_BATCHES)
        recompute_norm_statistics(network, (sized(images) for images, _ in batches))
        run = self.problem.run
        return network, run.task.evaluate(
            lambda x: network(sized(x)), validation, run.data.class_names
        )
