"""Fine-tuning a space's parent. Its subnets are the candidates, and it teaches the winner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.model_files import load_model
from densenas.core.sources.model_header import ModelHeader, Parent
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits, side_of
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.data.sources import has_photos
from densenas.search.prune.subnets import routes_by_size, whole_choice
from densenas.search.select.problem import Problem
from densenas.search.settings import SearchSettings
from densenas.train.engine.recipe import Recipe
from densenas.train.initial_weights import find_start
from densenas.train.records import TrainPlan, TrainSettings
from densenas.train.run import Run
from densenas.train.stage import train_network

# Small networks learn from a teacher that sees more detail than they do.
_LEAST_SIDE_PX = 160
_TEACHERS_BUDGETS = 1.5
# Of a fine-tuning's usual length. The winner goes on from where its teacher ends.
_LENGTH_SHARE = 0.6
# Of the time of `search run`.
_TEACHERS_SHARE = 0.7


def least_side_px(run: Run) -> int:
    """Upscaled thumbnails hold no more detail, so a teacher does not enlarge those."""
    return _LEAST_SIDE_PX * (has_photos(run.data))


def teachers_size(
    wholes: Sequence[Architecture],
    cost: Callable[[Architecture], float],
    target: tuple[float, float] | None,
    least_side_px: int,
) -> tuple[int, int]:
    """The largest at which the whole parent is not far over the budget, or else the least."""
    most = _TEACHERS_BUDGETS * target[1] if target else math.inf
    size = (largest_that_fits(wholes, cost, most) or wholes[0]).input_size
    scale = max(1, least_side_px / side_of(size))
    return round(scale * size[0]), round(scale * size[1])


def _is_copy(kept: Path, run: Run, space: AnySpace) -> bool:
    """With --force, the user's own file is read again: they may have trained it further."""
    parent = load_header(kept, ModelHeader).parent if kept.exists() else None
    is_stale = run.force and Path(space.name).exists()
    # Only a run that fine-tunes its parent has no teacher. Any other keeps a subnet there.
    is_inherited = kept == run.folder.initial and (run.force or run.folder.teacher.exists())
    return bool(parent and parent.name == space.name) and not (is_stale or is_inherited)


def load_parent(run: Run, space: ParentSpace) -> Model:
    """A run keeps a copy, so that it never needs the hub again."""
    copies = RunFolder(run.folder.teacher).initial, run.folder.initial
    model = load_model(next((path for path in copies if _is_copy(path, run, space)), space.name))
    if not model.parent or model.parent.name != space.name:  # It is one of our own.
        licence = model.parent.licence if model.parent else None
        model = replace(model, parent=Parent(name=space.name, revision=None, licence=licence))
    own = ParentSpace.of(space.name, model.architecture)
    if space.finds_boxes and not own.finds_boxes:
        own = own.replace(tail_op=space.tail_op, tail_width=space.tail_width)
    if space.parent().body not in (own.parent().body, own.for_int8("unsigned").parent().body):
        raise DensenasError(
            f"{space.name} is not the network that the table is for. Build the table again."
        )
    return model


def teachers_recipe(settings: SearchSettings) -> TrainSettings:
    """The search's. It keeps no images back, as those of the search are kept back already."""
    given = {key: value for key, value in settings.given.items() if key in Recipe.model_fields}
    recipe = TrainSettings(**given, validation_fraction=0).in_share_of_time(_TEACHERS_SHARE)
    if recipe.usual_length:  # The user's own, or the task's.
        return recipe
    usual = recipe.resolved(preset="pretrained").usual_length or recipe.DEFAULT_LENGTH
    return recipe.replace(usual_length=[math.ceil(_LENGTH_SHARE * count) for count in usual])


def parent_to_tune(problem: Problem) -> Model:
    """It must end with the search's classes and no others, so other names are dropped."""
    parent = problem.parent
    assert parent is not None
    if parent.trained_on and (known := parent.class_names) != problem.run.data.class_names:
        return replace(parent, class_names=tuple(f"earlier class {n}" for n in range(len(known))))
    return parent


def fine_tune(problem: Problem, steps: int) -> Model:
    """It never sees the search's validation images, which must judge all candidates alike."""
    run, parent = problem.run, parent_to_tune(problem)
    folder = RunFolder(run.folder.teacher)
    encoding = problem.cost_model.encoding
    wholes = (whole_choice(encoding, own) for own, *_ in routes_by_size(encoding))
    costs = {encoding.architecture(whole): problem.cost_model.of(whole) for whole in wholes}
    size = teachers_size([*costs], costs.__getitem__, problem.target, least_side_px(run))
    if folder.holds_training and not run.force:
        size = TrainPlan.load(folder.train_settings).architecture.input_size
    log.info("Fine-tuning the whole parent at %dx%d.", *size)
    space = problem.encoding.space
    kept = folder.initial
    run.ranks.decide(lambda: None if _is_copy(kept, run, space) else parent.save(kept))
    start, _ = find_start(None, folder.initial, size, folder.path)
    start = start.with_tail_of(space)
    train_network(
        replace(run, folder=folder), start, teachers_recipe(problem.settings), steps=steps
    )
    return run.ranks.decide(lambda: Model.load(folder.model))
