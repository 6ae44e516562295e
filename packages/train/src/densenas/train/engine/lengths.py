"""A schedule's length: as its recipe says, or as many steps as fit its `max_minutes`."""

import math
import time
from collections.abc import Callable
from itertools import islice

from densenas.train.engine.distributed import Distributed, RankLoader
from densenas.train.engine.loop import Schedule
from densenas.train.engine.recipe import Recipe

# The rest of the time is for selection and evaluation, and for a machine that slows down.
_SCHEDULE_SHARE = 0.8


def steps_that_fit(
    make_schedule: Callable[[int], Schedule], ranks: Distributed, limit_s: float, enough: float
) -> int:
    """Where far more than `enough` fit, a rough count will do."""
    # Miniature schedules, each longer than the last, until one gives a steady rate.
    for count in (3, 15, 60):
        steps = make_schedule(1 + count).steps(0)
        float(next(steps))  # The first starts the workers.
        began_s = time.monotonic()
        float(sum(islice(steps, count)))
        took_s = ranks.decide(lambda: time.monotonic() - began_s)  # noqa: B023
        fitting = max(1, int(_SCHEDULE_SHARE * limit_s * count / took_s))
        if took_s > 0.02 * limit_s or fitting > 10 * enough:
            break
    return fitting


def wanted_steps(recipe: Recipe, loader: RankLoader) -> int:
    """The schedule's length without a time limit."""
    return recipe.total_steps(loader.steps_per_epoch(recipe.batch_size))


def count_steps(
    recipe: Recipe,
    loader: RankLoader,
    make_schedule: Callable[[int], Schedule],
    planned: int | None = None,
) -> int:
    """`planned` steps take the place of the recipe's, unless that has a time limit of its own."""
    if not recipe.max_minutes:
        return planned or wanted_steps(recipe, loader)
    most = wanted_steps(recipe, loader) if recipe.epochs or recipe.steps else math.inf
    fitting = steps_that_fit(make_schedule, loader.ranks, 60 * recipe.max_minutes, most)
    return int(min(fitting, most))
