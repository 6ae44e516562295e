"""A run's plan: all that is decided before its stages, and how the time is shared among them.

Nothing here reads a clock, trains or touches a device.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from pydantic import Field

from densenas.core.errors import DensenasError
from densenas.core.progress import duration
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Document
from densenas.latency.tables.work import building_s, reference_networks
from densenas.search.outline import Brief, Length, Outline
from densenas.search.registry import method_for
from densenas.train.engine.recipe import EFFORTS, Recipe
from densenas.train.tasks import task_of

_TABLE, _RANKING = "Measuring the table", "Ranking the candidates"
_TRAINING, _CLOSING = "Training the network", "Scoring and export"
# Without a limit, a CPU trains for no longer than the first time, and a heavier parent must need
# no more than the second. Both grow with a schedule that shows more than the usual images.
_USUAL_S, _HEAVIER_S = 15 * 60, 12 * 60
_DETECTORS_S = 10 * 60
# Of the usual steps: the least that a limit must leave, and the least for a heavier parent.
_FEWEST_SHARE, _HEAVIER_SHARE = 0.1, 0.6
# The table's sampling: with subnets, of whole layers alone, and at most this share of a limit.
_SAMPLING_S, _WHOLE_SAMPLING_S, _SAMPLING_SHARE = 25.0, 8.0, 0.1
# Under a limit, a measurement waits for a quiet spell for no more than this share of it.
_WAITING_SHARE, _LEAST_WAITING_S = 0.03, 3.0
# Scoring an image in all of its ways takes about as long as training on it.
_CLOSING_S, _SCORED_BESIDE, _LOADED_AGAIN = 20.0, 1000, 3


class RunPlan(Document):
    """`asked` is a hash of the flags and the images. A run from an earlier release has no lengths.

    Without a `search`, the run fine-tunes a whole parent, and `subnets` is the space that other
    networks can be derived from. `usual_s` is the time that it would take without `max_minutes`.
    """

    FORMAT: ClassVar[str] = "densenas-plan"

    asked: str = ""
    space: AnySpace
    subnets: AnySpace | None = None
    effort: Literal["quick", "normal", "thorough"] | None = None
    search: Length | None = None
    training: Length | None = None
    sampling_s: float | None = None
    waiting_s: float | None = None
    stages_s: dict[str, float] = Field(default_factory=dict)
    max_minutes: float | None = None
    usual_s: float = 0.0

    @property
    def total_s(self) -> float:
        return sum(self.stages_s.values())

    @property
    def share(self) -> float:
        """Of their usual steps, the least that a training gets."""
        lengths = filter(None, (self.search, self.training))
        return min((each.steps / each.usual_steps for each in lengths), default=1.0)

    def gains_from(self, max_minutes: float | None) -> bool:
        """Whether it was cut short, and that limit is longer."""
        if self.share >= 1 or max_minutes == self.max_minutes:
            return False
        limit_s, before_s = (60 * (minutes or 0) for minutes in (max_minutes, self.max_minutes))
        return (limit_s or self.usual_s) > (before_s or self.total_s)

    def lines(self) -> Iterator[str]:
        space, stage = self.space, method_for(self.space).STAGE
        if self.subnets:
            height, width = space.input_size
            yield f"The plan is to fine-tune the whole of {space.name} at {height}x{width} px:"
        else:
            sizes = ", ".join(f"{height}x{width}" for height, width in space.sizes)
            yield f"The plan is to search inside {space.name} at {sizes} px:"
        lengths = {stage: self.search, _TRAINING: self.training}
        for name, seconds in self.stages_s.items():
            steps = f", in {length.steps:,} steps" if (length := lengths.get(name)) else ""
            yield f"  {name:<24}{duration(seconds)}{steps}"
        yield f"That is roughly {duration(self.total_s)}. To choose, give --space or --input-size."
        if self.share < 1:
            yield (
                f"The trainings get {self.share:.0%} of their usual steps. Give more --max-minutes "
                "for longer ones."
            )


@dataclass(frozen=True)
class Limits:
    """`loading_s_per_layer` is what the device took to load a network, or to build its engine."""

    max_minutes: float | None = None
    sampling_s: float | None = None
    fps: float | None = None
    loading_s_per_layer: float = 0.0
    # What it took to choose a detector's space.
    scouting_s: float = 0.0

    @property
    def detectors_s(self) -> float:
        """The time that the choice of a detector's space is made for."""
        return 60 * self.max_minutes if self.max_minutes else _DETECTORS_S


def _scaled(length: Length, share: float, recipe: Recipe) -> Length:
    """Epochs or steps that the user gave are upper limits."""
    share = min(share, 1) if recipe.epochs or recipe.steps else share
    return length.replace(steps=max(1, round(share * length.usual_steps)))


def _times_usual(outline: Outline) -> float:
    shown = outline.training.usual_steps * outline.training.batch_size
    return max(1, shown / task_of(outline.space).USUAL_IMAGES)


def _usual_share(outline: Outline, brief: Brief) -> float:
    """Only a CPU's trainings are shortened unasked, and only if they were given no length."""
    if (
        not brief.run.ranks.is_one_cpu
        or brief.searching.has_a_length
        or brief.training.has_a_length
    ):
        return 1.0
    return min(1.0, max(EFFORTS["quick"], _USUAL_S * _times_usual(outline) / outline.trainings_s))


def _sampling_s(outline: Outline, limits: Limits) -> float:
    usual_s = _SAMPLING_S if outline.search else _WHOLE_SAMPLING_S
    most_s = _SAMPLING_SHARE * 60 * limits.max_minutes if limits.max_minutes else usual_s
    return limits.sampling_s or min(usual_s, most_s)


def _fixed_s(outline: Outline, brief: Brief, limits: Limits) -> tuple[float, float, float]:
    """The table, the ranking and the closing, which no limit shortens."""
    space, per_layer_s, tests = outline.space, limits.loading_s_per_layer, len(brief.run.data.test)
    table_s = building_s(space, limits.fps, per_layer_s, _sampling_s(outline, limits))
    loading_s = _LOADED_AGAIN * per_layer_s * len(reference_networks(space)[-1].segments)
    image_s = outline.training.step_s / outline.training.batch_size
    closing_s = _CLOSING_S + 0.7 * image_s * (tests + min(tests, _SCORED_BESIDE)) + loading_s
    return 0 if brief.has_table else table_s, outline.ranking_s, closing_s


def _share(outline: Outline, brief: Brief, limits: Limits) -> float:
    """Of the trainings' usual steps."""
    if not limits.max_minutes:
        return _usual_share(outline, brief)
    left_s = 60 * limits.max_minutes - limits.scouting_s - sum(_fixed_s(outline, brief, limits))
    return left_s / outline.trainings_s


def _heaviest(outlines: Iterable[Outline], brief: Brief, limits: Limits) -> Outline:
    """The first, or the last of the following ones that trains in a reasonable time."""
    chosen = next(rising := iter(outlines))
    for outline in rising:
        if limits.max_minutes:
            is_reasonable = _share(outline, brief, limits) >= _HEAVIER_SHARE
        else:
            is_reasonable = outline.trainings_s <= _HEAVIER_S * _times_usual(outline)
        if not is_reasonable:
            break
        chosen = outline
    return chosen


def decide(first: AnySpace, brief: Brief, limits: Limits) -> RunPlan:
    """The plan for a run in that space, or in one of the brief's others.

    Raises:
        DensenasError: The time limit is too short.
    """
    method = method_for(first)
    outline = _heaviest(method.outlines(brief), brief, limits)
    share, minutes = _share(outline, brief, limits), limits.max_minutes
    table_s, ranking_s, closing_s = fixed_s = _fixed_s(outline, brief, limits)
    if share < _FEWEST_SHARE:
        raise _too_short(outline, brief, limits)
    search = outline.search and _scaled(outline.search, share, brief.searching)
    training = _scaled(outline.training, share, brief.training)
    stages_s = {
        _TABLE: table_s,
        method.STAGE: search.total_s if search else 0,
        _RANKING: ranking_s,
        _TRAINING: training.total_s,
        _CLOSING: closing_s,
    }
    return RunPlan(
        space=outline.space,
        subnets=outline.subnets,
        effort=brief.searching.effort,
        search=search,
        training=training,
        sampling_s=_sampling_s(outline, limits),
        waiting_s=minutes and max(_LEAST_WAITING_S, _WAITING_SHARE * 60 * minutes),
        stages_s={name: seconds for name, seconds in stages_s.items() if seconds},
        max_minutes=minutes,
        usual_s=sum(fixed_s) + _usual_share(outline, brief) * outline.trainings_s,
    )


def _too_short(outline: Outline, brief: Brief, limits: Limits) -> DensenasError:
    fixed_s = _fixed_s(outline, brief, replace(limits, max_minutes=None))
    least, full = (
        math.ceil((sum(fixed_s) + share * outline.trainings_s) / 60) for share in (_FEWEST_SHARE, 1)
    )
    table = f" The table alone takes about {duration(fixed_s[0])}." * (fixed_s[0] > 60)
    return DensenasError(
        f"That is too little time for a run in {outline.space.name}.{table} Give --max-minutes "
        f"{least} at the least, or {full} for trainings of the usual length."
    )
