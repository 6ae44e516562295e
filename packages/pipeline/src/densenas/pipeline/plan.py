"""Saying at the start what a run will do, and how long each stage will take."""

import math
import time
from dataclasses import dataclass

from densenas.core.errors import log
from densenas.core.progress import duration
from densenas.core.time_limits import SCHEDULE_SHARE
from densenas.search.forecast import Forecast, Pacing
from densenas.train.engine.recipe import EFFORTS

_ABOUT_AS_LONG = 0.9
# A busy machine trains up to so many times slower than was forecast.
_SLOWEST = 1.5


def _share_that_fits(forecast: Forecast, left_s: float) -> float:
    """Of the usual length of the trainings."""
    elastic_s = sum(forecast.stages_s[stage] for stage in forecast.elastic)
    return max(left_s - (forecast.total_s - elastic_s), 0) / elastic_s


def plan_text(name: str, forecast: Forecast, spent_s: float, left_s: float | None) -> str:
    """`left_s` is what remains of a time limit."""
    share = 1 if left_s is None else _share_that_fits(forecast, left_s)
    full = f"A full run needs about {duration(spent_s + forecast.total_s)}."
    if left_s is not None and share < forecast.fewest_share:
        return (
            f"--max-minutes is probably too short for a search in {name}. The time then goes to "
            f"training the largest network that fits the budget. {full}"
        )
    lines = [f"The plan for {name}:"]
    lines += [f"  {n:<24}{duration(s)}" for n, s in forecast.at_share(share).stages_s.items()]
    if forecast.pacing and forecast.pacing.shortened:
        full = (
            f"That is about {duration(spent_s + forecast.total_s)}, with shortened trainings. With "
            f"--effort normal, it would need about {duration(spent_s + forecast.full_s)}."
        )
    if left_s is None:
        return "\n".join([*lines, full])
    if share < _ABOUT_AS_LONG:
        fits = (
            f"--max-minutes leaves the trainings about {5 * math.ceil(20 * share)}% of their steps."
        )
    else:
        fits = "That fits --max-minutes, and any spare time goes to longer trainings."
    return "\n".join([*lines, f"{full} {fits}"])


@dataclass
class Announcer:
    """Both times are readings of `time.monotonic`. The others are of the last plan."""

    began_s: float
    deadline_s: float | None
    announced: str | None = None
    pacing: Pacing | None = None

    def __call__(self, name: str, forecast: Forecast) -> None:
        self.pacing = forecast.pacing
        if name != self.announced:
            now_s, self.announced = time.monotonic(), name
            left_s = self.deadline_s and self.deadline_s - now_s
            log.info("%s", plan_text(name, forecast, now_s - self.began_s, left_s))

    def end_of_training_s(self) -> float | None:
        """When the winner's training must end to keep to the plan. None if it surely will."""
        if self.pacing is None:
            return None
        now_s, needed_s = time.monotonic(), self.pacing.full_training_s / SCHEDULE_SHARE
        end_s = max(self.began_s + self.pacing.allowed_s, now_s + EFFORTS["quick"] * needed_s)
        return end_s if now_s + _SLOWEST * needed_s > end_s else None
