"""Choosing a schedule's length."""

import math
import time
from collections.abc import Callable
from itertools import islice

from densenas.core.time_limits import SCHEDULE_SHARE
from densenas.search.engine.distributed import Distributed, RankFeed
from densenas.search.engine.loop import Task
from densenas.search.engine.recipe import Recipe


def end_of(recipe: Recipe, deadline_s: float | None) -> float | None:
    """When a stage that begins now must end, as a reading of `time.monotonic`."""
    ends = [time.monotonic() + 60 * recipe.max_minutes] if recipe.max_minutes else []
    return min(ends + ([] if deadline_s is None else [deadline_s]), default=None)


def steps_that_fit(
    make_task: Callable[[int], Task], ranks: Distributed, end_s: float, enough: float = math.inf
) -> int:
    """Where far more than `enough` fit, a rough count will do."""
    # Miniature schedules, each longer than the last, until one gives a steady rate.
    for trial_steps in (3, 15, 60):
        steps = make_task(1 + trial_steps).steps(0)
        float(next(steps))  # The first starts the workers.
        began_s = time.monotonic()
        float(sum(islice(steps, trial_steps)))
        now_s = time.monotonic()
        trial_s, left_s = ranks.decide(lambda: (now_s - began_s, end_s - now_s))  # noqa: B023
        fitting = max(1, int(SCHEDULE_SHARE * left_s * trial_steps / trial_s))
        if trial_s > 0.02 * left_s or fitting > 10 * enough:
            break
    return fitting


def wanted_steps(recipe: Recipe, feed: RankFeed) -> int:
    """The schedule's length without a time limit."""
    return recipe.total_steps(feed.steps_per_epoch(recipe.batch_size))


def count_steps(
    recipe: Recipe, feed: RankFeed, make_task: Callable[[int], Task], end_s: float | None
) -> int:
    """The schedule's length: as the recipe says, or what fits before `end_s`."""
    if end_s is None:
        return wanted_steps(recipe, feed)
    fills_time = recipe.max_minutes and not (recipe.epochs or recipe.steps)
    most = math.inf if fills_time else wanted_steps(recipe, feed)
    return int(min(steps_that_fit(make_task, feed.ranks, end_s, most), most))
