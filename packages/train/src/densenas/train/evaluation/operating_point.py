"""Choosing the threshold that misses no more than a given share of the defects."""

import math

import numpy as np
from scipy.special import betaincinv

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import OperatingPoint
from densenas.core.spaces.encoding import Array
from densenas.data.files.stores import Indices
from densenas.data.sets.dataset import Data
from densenas.data.sets.validation import usual_fraction
from densenas.train.engine.distributed import RankLoader
from densenas.train.evaluation.screening import Screens, screen, shows_defect
from densenas.train.records import Goal
from densenas.train.tasks import Task, task_for
from densenas.train.tasks.intervals import independent_images

_CONFIDENCE, _LEAST_THRESHOLD = 0.95, 1e-6
# With just enough defects, the one worst decides. More let the threshold pass over a few.
_DEFECTS_TO_SPARE, _MOST_FRACTION = 3, 0.25


def needed_defects(max_missed_percent: float) -> int:
    """If none of so many is missed, the true share is below that one."""
    return math.ceil(math.log(1 - _CONFIDENCE) / math.log1p(-max_missed_percent / 100))


def checked(goal: Goal, data: Data) -> Goal:
    """With the good class as the data spells it."""
    if goal == Goal():
        return goal
    if goal.max_missed_percent and data.labelled_by:
        raise DensenasError(
            "--max-missed cannot be promised on labels that a model made, since nobody has seen "
            "what that missed. Correct the labels first, or remove --max-missed."
        )
    good = task_for(data).good_class(goal.good, data.class_names)
    if good and good not in data.class_names:
        log.info("No box has the class '%s', so an image is good if it has no box.", good)
    return goal.replace(good=good)


def fraction_for(goal: Goal, data: Data) -> float | None:
    """The share of the training images to hold out, if the goal needs more than the usual one."""
    if not goal.max_missed_percent:
        return None
    defects = data.train.groups[shows_defect(data.train, data.class_names, goal.good)]
    wanted = _DEFECTS_TO_SPARE * needed_defects(goal.max_missed_percent)
    fraction = min(wanted / max(independent_images(defects), 1), _MOST_FRACTION)
    return round(fraction, 3) if fraction > usual_fraction(len(data.train)) else None


def highest_threshold(scores: Array, groups: Indices, max_missed_percent: float) -> float:
    """Of some defects' scores, the highest below which no more than that share is to be expected.

    The bound is Clopper and Pearson's, on one side. With too few defects, it is the lowest score.
    """
    independent = independent_images(groups)
    missed = np.arange(len(scores)) * independent / len(scores)
    bounds = 100 * betaincinv(missed + 1, independent - missed, _CONFIDENCE)
    return float(np.sort(scores)[max(int((bounds <= max_missed_percent).sum()) - 1, 0)])


def with_operating_point(
    task: Task,
    model: Model,
    goal: Goal,
    validation: RankLoader | None,
    network: Screens | None = None,
) -> Model:
    """`network` is what will be shipped, if that is not the model's own."""
    if goal == Goal():
        return model
    usual, wanted = task.usual_reject_from(model), goal.max_missed_percent
    point = OperatingPoint(**dict(goal), reject_from=usual, counts_boxes=task.COUNTS_BOXES)
    if wanted:
        point = point.replace(needed_defects=needed_defects(wanted))
    model = model.deciding_by(point)
    if not (wanted and validation):
        return model
    found = screen(task, network or model.with_novelty or model.network, validation, model)
    defects = found.defects(task, model.class_names, validation)
    if not len(defects.scores):
        return model
    edge = _lowered(highest_threshold(defects.scores, defects.groups, wanted))
    point = point.replace(defects=int(independent_images(defects.groups) + 1e-9))
    point = point.replace(out_of_reach=point.is_promised and edge <= _LEAST_THRESHOLD)
    if not point.is_promised:  # Every defective part is then rejected, at least.
        edge = _lowered(defects.of_images[defects.defective].min())
        edge = min(edge, task.usual_reject_from(model, found.predictions))
    return model.deciding_by(point.replace(reject_from=edge))


def _lowered(score: float) -> float:
    """A little, so that a runtime's rounding does not let that very defect pass."""
    return max(float(f"{0.995 * min(score, 1):.3g}"), _LEAST_THRESHOLD)
