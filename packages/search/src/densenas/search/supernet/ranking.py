"""Ranking a supernet's candidates, whose losses differ by less than one batch's noise."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from densenas.core.memory import keeping_freed_memory
from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Array, Choice
from densenas.search.select.halving import Entrant, by_scores, successive_halving
from densenas.search.select.ranking import LossRanker
from densenas.train.engine.recipe import Recipe
from densenas.train.records import TrainSettings

# So many candidates see each batch. The next batch goes to others.
_SIDE_BY_SIDE = 10
# A supernet that was trained on smoothed labels is too unsure. All count at the best of these.
_OUTPUT_SCALES = (1.0, 1.3, 1.7)
# How many batches of evidence are set against an op's effect, and against a candidate's own.
_OP_RIDGE, _CANDIDATE_RIDGE = 1.0, 20.0
# The finalists go on from the supernet's weights, at this share of its learning rate.
_LR_SHARE = 0.3


def pooled(features: Array, scored: list[list[int]], losses: list[Array]) -> Array:
    """Each candidate's loss, up to a constant, as the sum of its `features`' effects and its own.

    For each batch, `scored` has the candidates that saw it, and `losses` how they did.
    """
    design = np.hstack([features / _OP_RIDGE**0.5, np.eye(len(features)) / _CANDIDATE_RIDGE**0.5])
    # Only differences within a batch count, so a hard batch is held against nobody.
    rows = np.vstack([design[some] - design[some].mean(0) for some in scored])
    seen = np.concatenate([each - each.mean() for each in losses])
    effects = np.linalg.solve(rows.T @ rows + np.eye(rows.shape[1]), rows.T @ seen)
    fitted: Array = design @ effects
    return fitted


def _parts(choice: Choice) -> set[object]:
    return {*choice.edges, *choice.ops}


def _standardised(values: Array) -> Array:
    found: Array = (values - values.mean()) / (values.std() + 1e-12)
    return found


@dataclass
class PooledRanker(LossRanker):
    """Two things weigh the same: a low loss, and many activations.

    A short schedule favours late layers, whose many weights learn quickly. The count of activations
    needs no training, and stands for what a long one can still gain (Mellor et al., 2021).
    """

    # So many of the best then train briefly, at first for so many steps.
    finalists: int = 1
    first_steps: int = 1
    _winner: Choice | None = None

    def best(self, candidates: list[Choice]) -> Choice:
        """Asked again, as for a winner that measured over its budget, it trains nothing more."""
        if winner := self._winner:
            return max(candidates, key=lambda one: len(_parts(one) & _parts(winner)))
        if len(candidates) == 1:
            return candidates[0]
        order = np.argsort(-self.scores(candidates, self.losses(candidates)), kind="stable")
        best = [candidates[number] for number in order[: self.finalists]]
        if best[1:]:
            number = successive_halving(self.problem.run.task, [*map(self._entrant, best)])
            self._winner = best[number]
        return self._winner or best[0]

    def _entrant(self, choice: Choice) -> Entrant:
        run, (training, validation) = self.problem.run, self.problem.loaders_alone
        recipe = TrainSettings(**self.problem.settings.values_of(Recipe.model_fields))
        return Entrant(
            self.network.encoding.architecture(choice),
            training,
            recipe.replace(lr=_LR_SHARE * recipe.lr),
            self.first_steps,
            by_scores(run.task, validation, run.data.class_names),
            self.network.inherit(choice).state_dict(),
        )

    def scores(self, candidates: list[Choice], losses: Array) -> Array:
        """The higher, the better."""
        networks = map(self.network.encoding.architecture, candidates)
        activations = np.log([network.whole.activations for network in networks])
        return _standardised(activations) - _standardised(losses)

    def _features(self, candidates: list[Choice]) -> Array:
        """[candidate, op or connection]: 1 for those that it has."""
        every = [*dict.fromkeys(part for one in candidates for part in (*one.edges, *one.ops))]
        owned = [*map(_parts, candidates)]
        return np.array([[part in own for part in every] for own in owned], float)

    @torch.no_grad()
    def losses(self, candidates: list[Choice]) -> Array:
        """On validation images. Norms use each batch's own statistics, and so the candidate's."""
        task, validation = self.problem.run.task, self.problem.loaders_alone[1]
        size = min(self.batch_size, max(len(validation.images), 2))
        together, rng = min(_SIDE_BY_SIDE, len(candidates)), np.random.default_rng(0)
        # Few candidates need fewer batches, and none gains from seeing an image twice.
        most = len(candidates) * validation.steps_per_epoch(size)
        count = max(1, int(min(self.allowed_batches(size, len(candidates)), most) / together))
        scored, losses, turns = [], [], np.zeros(len(candidates))
        with keeping_freed_memory(), Progress("Ranking candidates", count, "batches") as bar:
            for images, labels in islice(validation.shuffled(size, 0), count):
                some = np.argsort(turns + rng.random(len(turns)))[:together].tolist()
                outputs = (self.network.run_choice(images, candidates[n]) for n in some)
                each = [task.loss(s * own, labels) for own in outputs for s in _OUTPUT_SCALES]
                losses.append(torch.stack(each).view(together, -1).cpu().numpy())
                scored.append(some)
                turns[some] += 1
                bar.update()
        scale = np.mean(losses, (0, 1)).argmin()
        return pooled(self._features(candidates), scored, [each[:, scale] for each in losses])
