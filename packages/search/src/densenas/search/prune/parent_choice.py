"""Choosing a pretrained parent for a budget, some images and the time that there is."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from densenas.core.errors import UnavailableError, log
from densenas.core.networks.model_files import load_model
from densenas.core.progress import duration
from densenas.core.sources.spaces import load_space
from densenas.core.spaces.architecture import InputSize
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import shaped_like
from densenas.data.dataset import Data
from densenas.data.decoder import UNREADABLE
from densenas.data.images import Images, usual_size
from densenas.data.loader import Loader
from densenas.latency.backends import open_backend
from densenas.latency.tables.work import building_s
from densenas.latency.timer import Timer
from densenas.search.forecast import TABLE, Forecast
from densenas.search.method import Sizing
from densenas.search.prune.forecast import allowed_s, forecast
from densenas.search.prune.sizes import Sizer
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.inference import fixed_network
from densenas.train.run import Run
from densenas.train.trial.probe import Probe, balanced_percent

# A search makes a parent about this much faster at little loss. The largest input at which the
# whole parent takes this many budgets is its reach.
_CUT = 2.0
# A heavier parent is fetched when the lighter one reaches the first, and tried from the second.
_ROOMY_PX, _LEAST_REACH_PX = 160, 128
_PROBE_IMAGES, _PROBE_BATCH = 1024, 64
# A time limit must leave a heavier parent this share of its steps, which is safely enough to
# search.
_LEAST_SHARE = 0.6


@dataclass(frozen=True)
class _Option:
    """A parent at its sizes, the size that a search inside it can afford, and its run's stages."""

    space: ParentSpace
    reach: tuple[int, int]
    forecast: Forecast


def _probed(images: Images) -> Images:
    return images.take(np.random.default_rng(0).permutation(len(images))[:_PROBE_IMAGES])


def probe_top1(space: ParentSpace, side: InputSize, data: Data, ranks: Distributed) -> float:
    """The balanced validation accuracy of a linear classifier on the parent's own features."""
    model = load_model(space.name, side)
    body = fixed_network(
        model.architecture.first(len(model.architecture.body)), model.network, ranks
    )
    some = _probed(data.train)
    whole_frame = model.preprocessing.replace(crop_fraction=None)
    loader = Loader(some, whole_frame, ranks)
    batches = [(body(x).flatten(1).cpu(), y.cpu()) for x, y in loader.once(_PROBE_BATCH)]
    features, labels = map(torch.cat, zip(*batches, strict=True))
    readable = (labels != UNREADABLE).numpy()
    features, kept = features[readable], labels.numpy()[readable]
    right = Probe(kept, some.groups[loader.positions][readable]).right(features)
    return balanced_percent(kept, right)


def _option(run: Run, space: ParentSpace, reach_px: int, sizer: Sizer) -> _Option:
    space = sizer.with_sizes(space)
    stages = forecast(sizer.as_timed(space), run, sizer.sizing.recipes, sizer.latency_ms)
    return _Option(space, shaped_like(sizer.frame, reach_px), stages)


def _announce(option: _Option, space: ParentSpace, sizer: Sizer) -> None:
    slowest_ms = sizer.whole_ms(space, space.input_size)
    table_s = building_s(space, sizer.timer.loading_s_per_layer, slowest_ms)
    sizer.sizing.announce(space.name, option.forecast.after(TABLE, table_s))


def _options(run: Run, first: ParentSpace, sizer: Sizer) -> list[_Option]:
    """The first, and those heavier ones that the budget has room for and the run has time for."""
    most_ms = _CUT * sizer.sizing.target_ms[1]
    found = [_option(run, first, reach_px := sizer.fitting_px(first, most_ms), sizer)]
    if sizer.sizing.others and reach_px >= _ROOMY_PX:
        _announce(found[0], found[0].space, sizer)
        log.info("Looking for a heavier parent. If one fits and is better, its plan follows.")
    for name in sizer.sizing.others:
        if reach_px < _ROOMY_PX:
            break
        try:
            space = load_space(name).adapt(classes=first.classes)
        except UnavailableError as error:
            log.warning("%s is left out. %s", name, error)
            continue
        assert isinstance(space, ParentSpace)
        if (reach_px := sizer.fitting_px(space, most_ms)) < _LEAST_REACH_PX:
            continue
        option = _option(run, space, reach_px, sizer)
        least = option.forecast.at_share(_LEAST_SHARE if run.deadline_s else 1)
        if least.total_s > allowed_s(run, sizer.sizing.recipes):
            log.info(
                "A run inside %s would take at least %s, so it and larger parents are left out. "
                "Give "
                "more --max-minutes to allow for them.",
                *(name, duration(least.total_s)),
            )
            break
        found.append(option)
    return found


def _noise_points(top1: float, images: Images) -> float:
    """Two standard errors of a balanced accuracy on the probe's images."""
    sample = _probed(images)
    groups = np.bincount(np.unique(np.stack([sample.labels, sample.groups]), axis=1)[0])
    return 2 * math.sqrt(top1 * (100 - top1) * np.sum(1 / groups[groups > 0])) / np.sum(groups > 0)


def _best(run: Run, options: list[_Option]) -> _Option:
    """Of those whose features are as good as the best within noise, the quickest to train."""
    scores = []
    for each in options:
        scores.append(probe_top1(each.space, each.reach, run.data, run.ranks.alone))
        log.info(
            "%s is in reach at %dx%d px, where its features give %.1f%%. Its run takes about %s.",
            *(each.space.name, *each.reach, scores[-1], duration(each.forecast.total_s)),
        )
    least = max(scores) - _noise_points(max(scores), run.data.train)
    good = [each for each, score in zip(options, scores, strict=True) if score >= least]
    return min(good, key=lambda each: (each.forecast.shortened, each.forecast.total_s))


def choose_parent(run: Run, first: ParentSpace, sizing: Sizing) -> ParentSpace:
    """`first`, or one of the others that there is room and time for, and that suits the data."""
    log.info("Choosing the parent and its input sizes.")
    with open_backend(sizing.backend) as backend:
        sizer = Sizer(Timer(backend), usual_size(run.data.train), sizing)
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
