"""Saying at the start what a run will do, and how long each stage will take."""

import math
import time
from dataclasses import dataclass

from densenas.core.errors import log
from densenas.core.progress import duration
from densenas.search.forecast import Forecast
from densenas.train.engine.recipe import EFFORTS

_ABOUT_AS_LONG = 0.9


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
    if forecast.shortened:
        usual = duration(spent_s + forecast.at_share(1 / EFFORTS["quick"]).total_s)
        full = (
            f"That is about {duration(spent_s + forecast.total_s)} with --effort quick, which this "
            f"run takes. With --effort normal, it would need about {usual}."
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
    shortened: bool = False

    def __call__(self, name: str, forecast: Forecast) -> None:
        if name != self.announced:
            now_s, self.announced, self.shortened = time.monotonic(), name, forecast.shortened
            left_s = self.deadline_s and self.deadline_s - now_s
            log.info("%s", plan_text(name, forecast, now_s - self.began_s, left_s))
