"""Judging candidates by their validation loss under the supernet's weights."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import nn

from densenas.core.networks.modules import recompute_norm_statistics, to_device
from densenas.core.progress import Progress
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice
from densenas.search.engine.distributed import RankFeed
from densenas.search.engine.optimizer import cross_entropy
from densenas.search.engine.scoring import Evaluation, evaluation_batch_size, score_network
from densenas.search.supernet.model import Supernet

_SURVIVORS = 1 / 3
_NORM_BATCHES = 8
# Ranking may look at this many images for each one that the search trained on.
_RANKING_SHARE = 0.4
_MAX_RANKING_IMAGES = 200_000


class Ranker(Protocol):
    def best(self, candidates: list[Choice]) -> Choice: ...

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, Evaluation | None]:
        """The network with the weights that it starts from, and their validation scores."""


@dataclass
class CandidateRanker:
    LEAST_BATCH: ClassVar[int] = 1
    LOGIT_SCALES: ClassVar[tuple[float, ...]] = (1.0,)

    supernet: Supernet
    training: RankFeed
    validation: RankFeed
    class_names: tuple[str, ...]
    searched_images: int

    @property
    def _batch_size(self) -> int:
        return max(evaluation_batch_size(self.supernet.encoding.space.input_size), self.LEAST_BATCH)

    def _allowed_batches(self, size: int, candidates: int) -> float:
        return min(_RANKING_SHARE * self.searched_images, _MAX_RANKING_IMAGES) / size

    @torch.no_grad()
    def best(self, candidates: list[Choice]) -> Choice:
        """Successive halving: all see the same few batches, and the better third sees more.

        Norms use each batch's own statistics, so they are those of the candidate.
        """
        size = min(self._batch_size, max(len(self.validation.images), 2))
        allowed, scales = self._allowed_batches(size, len(candidates)), self.LOGIT_SCALES
        rounds = max(1, math.ceil(math.log(len(candidates), 1 / _SURVIVORS)) - 1)
        # A very short search cannot afford them all, and keeps the likeliest.
        alive = list(range(min(len(candidates), max(2, int(allowed / rounds)))))
        losses, batches = (
            np.zeros((len(candidates), len(scales))),
            self.validation.shuffled(size, 0),
        )
        unseen = self.validation.steps_per_epoch(size)
        with Progress("Ranking candidates", rounds, "rounds") as bar:
            for _ in range(rounds):
                count = min(max(1, int(allowed / rounds / len(alive))), unseen)
                unseen -= count
                for images, labels in islice(batches, count if len(alive) > 1 else 0):
                    logits = (self.supernet.run_choice(images, candidates[n]) for n in alive)
                    each = [cross_entropy(s * own, labels) for own in logits for s in scales]
                    losses[alive] += torch.stack(each).view(len(alive), -1).cpu().numpy()
                alive.sort(key=lambda index: losses[index].min())
                alive = alive[: math.ceil(_SURVIVORS * len(alive))]
                bar.update()
        return candidates[alive[0]]

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, Evaluation]:
        """On the whole validation split, with norm statistics from training images."""
        network, ranks = self.supernet.inherit(choice), self.training.ranks
        to_device(network, ranks.device, ranks.memory_format)
        sized = partial(self.supernet.sized, choice=choice)
        batches = islice(self.training.shuffled(self._batch_size, 0), _NORM_BATCHES)
        recompute_norm_statistics(network, (sized(images) for images, _ in batches))
        scores = score_network(
            lambda x: network(sized(x)), self.validation, self.class_names, self._batch_size
        )
        return network, scores

    def dense(self, distribution: Distribution) -> Evaluation:
        """Of the supernet with every connection, and each layer's likeliest op."""
        ops = dict(enumerate(distribution.log_w.argmax(1)[:, None].tolist()))
        p = torch.tensor(distribution.p, dtype=torch.float32, device=self.training.ranks.device)
        forward = partial(self.supernet, edges=range(len(p)), ops=ops, p=p)
        return score_network(forward, self.validation, self.class_names, self._batch_size)
