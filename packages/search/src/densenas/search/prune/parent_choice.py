"""Choosing a pretrained parent for a budget, some images and the time that there is."""

from dataclasses import dataclass

from densenas.core.errors import log
from densenas.core.progress import duration
from densenas.core.sources.spaces import load_space
from densenas.core.spaces.architecture import WIDE_NECK_WIDTH
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import shaped_like
from densenas.data.images import usual_size
from densenas.latency.backends import open_backend
from densenas.latency.pace import network_timer
from densenas.latency.tables.work import building_s
from densenas.search.forecast import TABLE, Forecast
from densenas.search.method import Sizing
from densenas.search.prune.features import probe_features
from densenas.search.prune.forecast import allowed_s, forecast
from densenas.search.prune.sizes import Sizer
from densenas.train.run import Run

# A search makes a parent about this much faster at little loss. The largest input at which the
# whole parent takes this many budgets is its reach.
_CUT = 2.0
# A heavier parent is fetched when the lighter one reaches the first, and tried from the second.
_ROOMY_PX, _LEAST_REACH_PX = 160, 128
# The time must leave a heavier parent this share of its steps. With fewer, it gains nothing.
_LEAST_SHARE = 0.6


@dataclass(frozen=True)
class _Option:
    """A parent at its sizes, the size that a search inside it can afford, and its run's stages."""

    space: ParentSpace
    reach: tuple[int, int]
    forecast: Forecast


def _reach_px(space: ParentSpace, sizer: Sizer) -> int:
    """It is 0 if even the smallest input that keeps the labels visible is out of reach."""
    side_px = sizer.fitting_px(space, most_ms := _CUT * sizer.sizing.target_ms[1])
    return side_px * (sizer.whole_ms(space, shaped_like(sizer.frame, side_px)) <= most_ms)


def _with_widest_neck(space: ParentSpace, sizer: Sizer) -> ParentSpace:
    """Time that the largest input leaves over goes to the neck, unless the parent brings one."""
    if not space.finds_boxes or load_space(space.name).finds_boxes:
        return space
    wide = space.with_neck(space.finest_stride, WIDE_NECK_WIDTH)
    return wide if sizer.whole_ms(wide, wide.input_size) <= sizer.sizing.target_ms[1] else space


def _option(run: Run, space: ParentSpace, reach_px: int, sizer: Sizer) -> _Option:
    space = _with_widest_neck(sizer.with_sizes(space), sizer)
    stages = forecast(sizer.as_timed(space), run, sizer.sizing.recipes, sizer.latency_ms)
    return _Option(space, shaped_like(sizer.frame, reach_px), stages)


def _announce(option: _Option, space: ParentSpace, sizer: Sizer) -> None:
    slowest_ms = sizer.whole_ms(space, space.input_size)
    table_s = building_s(
        space, sizer.sizing.backend.fps, sizer.timer.loading_s_per_layer, slowest_ms
    )
    sizer.sizing.announce(space.name, option.forecast.after(TABLE, table_s))


def _options(run: Run, first: ParentSpace, sizer: Sizer) -> list[_Option]:
    """The first, and those heavier ones that the budget has room for and the run has time for."""
    roomy_px, least_px = (run.task.DETAIL * side for side in (_ROOMY_PX, _LEAST_REACH_PX))
    found = [_option(run, first, reach_px := _reach_px(first, sizer), sizer)]
    if sizer.sizing.others and reach_px >= roomy_px:
        _announce(found[0], found[0].space, sizer)
        log.info("Looking for a heavier parent. If one fits and is better, its plan follows.")
    for name in sizer.sizing.others:
        if reach_px < roomy_px:
            break
        space = run.data.train.fitted(load_space(name)).adapt(classes=first.classes)
        assert isinstance(space, ParentSpace)
        if (reach_px := _reach_px(space, sizer)) < max(least_px, sizer.least_side_px):
            continue
        option = _option(run, space, reach_px, sizer)
        shortens = run.deadline_s or option.forecast.pacing
        least_s = option.forecast.needs_s(_LEAST_SHARE if shortens else 1)
        if least_s > allowed_s(run, sizer.sizing.recipes):
            log.info(
                "A run inside %s would take at least %s, so it and larger parents are left out. "
                "Give more --max-minutes to allow for them.",
                *(name, duration(least_s)),
            )
            break
        found.append(option)
    return found


def _best(run: Run, options: list[_Option]) -> _Option:
    """Of those whose features are as good as the best within noise, the quickest to train."""
    probes = []
    for each in options:
        probes.append(probe_features(each.space, each.reach, run.data, run.ranks.alone))
        log.info(
            "%s is in reach at %dx%d px, where its features give %.1f%%.",
            *(each.space.name, *each.reach, probes[-1].top1),
        )
    best = max(probes, key=lambda each: each.soft_top1)
    good = [each for each, probe in zip(options, probes, strict=True) if not best.beats(probe)]
    return min(good, key=lambda each: each.forecast.full_s)


def choose_parent(run: Run, first: ParentSpace, sizing: Sizing) -> ParentSpace:
    """`first`, or one of the others that there is room and time for, and that suits the data."""
    log.info("Choosing the parent and its input sizes.")
    with open_backend(sizing.backend) as backend:
        sizer = Sizer(
            network_timer(backend), usual_size(run.data.train), sizing, run.data.train.least_side_px
        )
        options = _options(run, first, sizer)
        best = _best(run, options) if options[1:] else options[0]
        space = sizer.worth_measuring(best.space, run.deadline_s)
        listed = ", ".join(f"{height}x{width}" for height, width in space.input_sizes)
        log.info(
            "The search is inside %s, at %s px. Give --space or --input-size to choose.",
            *(space.name, listed),
        )
        _announce(best, space, sizer)
    return space
