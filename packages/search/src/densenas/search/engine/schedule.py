"""Choosing a schedule's length."""

import time
from collections.abc import Callable
from itertools import islice

from densenas.search.engine.distributed import RankFeed
from densenas.search.engine.loop import Task
from densenas.search.engine.recipe import Recipe


def count_steps(recipe: Recipe, feed: RankFeed, make_task: Callable[[int], Task]) -> int:
    """The schedule's length: as the recipe says, or what fits its `max_minutes`."""
    planned = recipe.total_steps(feed.steps_per_epoch(recipe.batch_size))
    if recipe.max_minutes is None:
        return planned
    seconds = 60 * recipe.max_minutes
    # Miniature schedules, each longer than the last, until one gives a steady rate.
    for trial_steps in (3, 15, 60):
        task, began_s = make_task(trial_steps), time.perf_counter()
        float(sum(islice(task.steps(0), trial_steps)))
        trial_s = feed.ranks.decide(lambda: time.perf_counter() - began_s)  # noqa: B023
        seconds -= trial_s
        if trial_s > 0.03 * seconds:
            break
    # The rest is left for selection and evaluation.
    fitting = max(1, int(0.8 * seconds * trial_steps / trial_s))
    return min(fitting, planned) if recipe.epochs or recipe.steps else fitting
