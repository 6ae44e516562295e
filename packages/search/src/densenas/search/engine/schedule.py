"""Choosing a schedule's length."""

import time
from collections.abc import Callable
from itertools import islice

from densenas.search.engine.distributed import RankFeed
from densenas.search.engine.loop import Task
from densenas.search.engine.recipe import Recipe

# The rest of the time is left for selection and evaluation, and for a machine that slows down.
_SCHEDULE_SHARE = 0.8


def count_steps(
    recipe: Recipe, feed: RankFeed, make_task: Callable[[int], Task], deadline_s: float | None
) -> int:
    """The schedule's length: as the recipe says, or what fits its time and the deadline."""
    planned = recipe.total_steps(feed.steps_per_epoch(recipe.batch_size))
    ends = [time.monotonic() + 60 * recipe.max_minutes] if recipe.max_minutes else []
    ends += [] if deadline_s is None else [deadline_s]
    if not ends:
        return planned
    # Miniature schedules, each longer than the last, until one gives a steady rate.
    for trial_steps in (3, 15, 60):
        steps = make_task(1 + trial_steps).steps(0)
        float(next(steps))  # The first starts the workers.
        began_s = time.monotonic()
        float(sum(islice(steps, trial_steps)))
        now_s = time.monotonic()
        trial_s, left_s = feed.ranks.decide(lambda: (now_s - began_s, min(ends) - now_s))  # noqa: B023
        if trial_s > 0.02 * left_s:
            break
    fitting = max(1, int(_SCHEDULE_SHARE * left_s * trial_steps / trial_s))
    return (
        fitting
        if recipe.max_minutes and not (recipe.epochs or recipe.steps)
        else min(fitting, planned)
    )
