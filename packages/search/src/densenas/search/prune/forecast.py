"""How long pruning will take."""

import math
import time
from dataclasses import replace

from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits
from densenas.data.sources import suitable_space
from densenas.search.forecast import (
    CLOSING,
    TRAINING,
    Forecast,
    Latency,
    Pacing,
    Recipes,
    closing_s,
    images_seen,
    step_s_per_image,
)
from densenas.search.prune.teacher import least_side_px, teachers_recipe, teachers_size
from densenas.train.engine.recipe import EFFORTS
from densenas.train.run import Run

# A search pays if it has time for this share of the steps of the parent's usual fine-tuning.
FEWEST_STEPS_SHARE = EFFORTS["quick"]
# A run that is given no length should have trained its winner within this time.
_USUAL_S, _USUAL_IMAGES = 18 * 60, 20_000
_PLANNED_SHARE = 0.9  # The rest is for the table.
TUNING = "Fine-tuning the parent"
# Of the time of a whole step: one whose first layers are frozen, and the teacher's answer.
_WITH_FROZEN, _ANSWERING = 0.65, 0.15
# Sorting, refitting and ranking take about as long as training the parent on so many images.
_PRUNING_IMAGES, _MEASURING_S = 5000, 8.0


def forecast(
    space: ParentSpace, run: Run, recipes: Recipes, latency_ms: Latency | None
) -> Forecast:
    """The winner is taken to train like the whole parent at the size at which that fits."""
    photos, on_one_cpu = suitable_space(run.data) != "small", run.ranks.is_one_cpu
    searching = recipes.searching.resolved(
        None, None, "pretrained", photos, on_one_cpu, run.task.RECIPES
    )
    tuning = teachers_recipe(searching).resolved(preset="pretrained")
    training = recipes.training.resolved(
        None, {"effort": searching.effort}, "distil", photos, on_one_cpu, run.task.RECIPES
    )
    wholes, target = [*map(space.parent, space.sizes)], searching.target
    winner = teacher = wholes[-1]
    if latency_ms and target:
        winner = largest_that_fits(wholes, latency_ms, target[1]) or wholes[0]
        teacher = space.parent(teachers_size(wholes, latency_ms, target, least_side_px(run)))
    step_s = {each: step_s_per_image(each, run.ranks) for each in {winner, teacher}}
    student_s = _ANSWERING * step_s[teacher] + step_s[winner]
    if winner == teacher:
        student_s = _WITH_FROZEN * step_s[winner]
    count = len(run.data.train)
    tuned_on = images_seen(tuning, (1 - searching.validation_fraction) * count)
    stages_s = {
        TUNING: _WITH_FROZEN * step_s[teacher] * tuned_on,
        "Pruning and ranking": _MEASURING_S + step_s[teacher] * _PRUNING_IMAGES / run.task.DETAIL,
        TRAINING: student_s * images_seen(training, count),
        CLOSING: closing_s(run, step_s[winner]),
    }
    usual = Forecast(stages_s, (TUNING, TRAINING), FEWEST_STEPS_SHARE)
    if not on_one_cpu or run.deadline_s or recipes.have_a_length:
        return usual
    pacing = Pacing(allowed_s(run, recipes), usual.total_s, stages_s[TRAINING])
    if usual.total_s <= pacing.allowed_s:
        return replace(usual, pacing=pacing)
    # In a given time, a heavier network on a larger input gains more than further steps do.
    assert tuning.usual_length
    length = tuple(math.ceil(FEWEST_STEPS_SHARE * count) for count in tuning.usual_length)
    pacing = replace(pacing, shortened=recipes.searching.replace(usual_length=length))
    least = usual.at_share(FEWEST_STEPS_SHARE)
    spare_s = max(_PLANNED_SHARE * pacing.allowed_s - least.total_s, 0)
    training_s = min(least.stages_s[TRAINING] + spare_s, stages_s[TRAINING])
    return replace(least, stages_s=least.stages_s | {TRAINING: training_s}, pacing=pacing)


def allowed_s(run: Run, recipes: Recipes) -> float:
    """What is left of the time limit, or else the usual time, which grows with the schedule."""
    if run.deadline_s:
        return run.deadline_s - time.monotonic()
    recipe = teachers_recipe(recipes.searching).resolved(
        preset="pretrained", on_one_cpu=run.ranks.is_one_cpu, of_task=run.task.RECIPES
    )
    return _USUAL_S * max(1, images_seen(recipe, len(run.data.train)) / _USUAL_IMAGES)
