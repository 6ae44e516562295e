"""An operating point for a file that answers otherwise than its model: in INT8, or resized."""

from dataclasses import replace

from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.model import Model
from densenas.core.networks.novelty import WithNovelty
from densenas.core.sources.model_header import OperatingPoint
from densenas.data.batches.loader import Loader
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.data.sets.validation import split_for_training
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.recipe import Recipe
from densenas.train.evaluation.novelty import fit_novelty, float_features
from densenas.train.evaluation.operating_point import with_operating_point
from densenas.train.evaluation.screening import Screens
from densenas.train.evaluation.test_images import seen_by
from densenas.train.records import Goal
from densenas.train.tasks import task_for


def limits_misses(model: Model) -> bool:
    return bool(model.operating_point and model.operating_point.max_missed_percent)


def held_out_again(model: Model, data: Data, recipe: Recipe | None) -> tuple[Images, Images | None]:
    """Images to fit on, and others to validate on. A limit on misses needs all that it had."""
    fraction = getattr(recipe, "validation_fraction", None) if limits_misses(model) else None
    known = data.train.of_first_classes(len(model.class_names))
    return split_for_training(known, fraction, model.trained_on)


def _decided_anew(
    model: Model,
    point: OperatingPoint,
    data: Data,
    validation: Images | None,
    ranks: Distributed,
    network: Screens | None = None,
) -> Model:
    """With what `point` was asked for, and a threshold of the `network`'s own."""
    new = validation and validation.where(~seen_by(model).knows(validation))
    loader = Loader(new, model.preprocessing, ranks) if new else None
    return with_operating_point(task_for(data), model, Goal().after(point), loader, network)


def point_in_int8(
    model: Model, rounded: Int8Network, data: Data, recipe: Recipe | None, ranks: Distributed
) -> OperatingPoint | None:
    """None if the model's own will do."""
    if not (model.operating_point and limits_misses(model) and rounded.novelty):
        return None
    shipped = ranks.copy_of(WithNovelty(rounded, model.architecture.whole, rounded.novelty))
    validation = held_out_again(model, data, recipe)[1]
    decided = _decided_anew(model, model.operating_point, data, validation, ranks, shipped)
    return decided.operating_point


def refitted(
    model: Model, point: OperatingPoint, data: Data, recipe: Recipe | None, ranks: Distributed
) -> Model:
    """With a novelty and an operating point for its present input size."""
    training, validation = held_out_again(model.deciding_by(point), data, recipe)
    novelty = fit_novelty(model, float_features(model, ranks), training, validation, ranks)
    return _decided_anew(replace(model, novelty=novelty), point, data, validation, ranks)
