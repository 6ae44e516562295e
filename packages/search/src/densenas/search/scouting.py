"""Choosing a detector's space by training a typical network of each briefly.

Only training tells whether some images need a pretrained parent, or more pixels, or finer maps.
"""

from collections.abc import Sequence
from statistics import fmean

from densenas.core.errors import log
from densenas.core.networks.model_files import load_model
from densenas.core.spaces.kinds import AnySpace
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.data.sets.dataset import Data
from densenas.search.outline import Brief, Length, Scout
from densenas.search.registry import method_for
from densenas.search.select.halving import Entrant, by_scores, halving_work, successive_halving
from densenas.search.select.problem import searched_data
from densenas.train.records import TrainSettings

_TRAINING_IMAGES, _VALIDATION_IMAGES = 200, 100
# A first round has this share of a whole training's usual steps.
_FIRST_SHARE, _FEWEST_STEPS, _BATCH = 0.04, 4, 16
# Where neither gets far in so short a time, a pretrained network gains far more from a long one.
_PARENTS_BONUS = 10.0
_SHARE_OF_RUN, _SLOWER = 0.12, 1.5


def _recipe(scout: Scout, brief: Brief) -> TrainSettings:
    preset = "pretrained" if scout.space.parent_name else "default"
    given = TrainSettings(batch_size=_BATCH, seed=brief.searching.seed)
    return given.resolved(preset=preset, of_task=brief.run.task.RECIPES)


def _entrant(scout: Scout, brief: Brief, data: Data, steps: int) -> Entrant:
    task, ranks, name = brief.run.task, brief.run.ranks.alone, scout.space.parent_name
    parent = load_model(name) if name else None
    how = preprocessing_for(
        data.train.sample(_BATCH), scout.network.input_shape, None, data.pixel_range, parent
    )
    # The trial has yet to show that mirroring is harmless.
    crops = Augmentation("photo", brief.searching.mirror or "none", whole_frame=True)
    validation = Loader(data.test.balanced_sample(_VALIDATION_IMAGES), how, ranks)
    judge = by_scores(task, validation, data.class_names)
    return Entrant(
        scout.network,
        Loader(data.train.balanced_sample(_TRAINING_IMAGES), how, ranks, crops),
        _recipe(scout, brief),
        max(steps, _FEWEST_STEPS),
        lambda network: judge(network) + _PARENTS_BONUS * bool(parent),
        parent.network[: len(parent.architecture.trunk)].state_dict() if parent else None,
    )


def _affordable(lengths: dict[Scout, Length], most_s: float) -> dict[Scout, Length]:
    """Those whose whole training takes no longer than that, or not much longer than the least."""
    most_s = max(most_s, _SLOWER * min(length.total_s for length in lengths.values()))
    return {k: v for k, v in lengths.items() if v.total_s <= most_s or k.space.parent_name}


def scouted(spaces: Sequence[AnySpace], brief: Brief, whole_s: float) -> tuple[AnySpace, float]:
    """The best of those spaces in its best shape, and about how long it took to find that.

    The whole run should take about `whole_s`.
    """
    data = searched_data(brief.run.data, brief.searching, None)
    lengths = {
        scout: Length.of(_recipe(scout, brief), len(data.train), brief.training_s(scout.network))
        for space in spaces
        for scout in method_for(space).scouts(brief)
    }
    scouts = [*(lengths := _affordable(lengths, whole_s))]
    if len(scouts) == 1:
        return scouts[0].space, 0.0
    usual_s = halving_work(len(scouts)) * fmean(each.total_s for each in lengths.values())
    share = min(_FIRST_SHARE, _SHARE_OF_RUN * whole_s / usual_s)
    log.info("Training %d detectors briefly, to see which kind suits these images.", len(scouts))
    entrants = [
        _entrant(scout, brief, data, round(share * length.steps))
        for scout, length in lengths.items()
    ]
    winner = scouts[successive_halving(brief.run.task, entrants)]
    log.info("The best of them is %s.", winner)
    return winner.space, share * usual_s
