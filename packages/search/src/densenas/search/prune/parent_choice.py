"""Choosing a pretrained parent, and the input sizes to search, for a budget and some images."""

import math
import time
from itertools import pairwise

import numpy as np
import torch

from densenas.core.errors import UnavailableError, log
from densenas.core.networks.model_files import load_model
from densenas.core.networks.modules import body_of, build_network
from densenas.core.progress import duration
from densenas.core.sources.spaces import load_space
from densenas.core.spaces.architecture import InputSize
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits, rising_sizes, shaped_like, side_of
from densenas.core.time_limits import LOADING_SHARE
from densenas.data.dataset import Data
from densenas.data.decoder import UNREADABLE
from densenas.data.images import Images, usual_size
from densenas.data.loader import Loader
from densenas.latency.backends import open_backend
from densenas.latency.tables.work import layers_to_load
from densenas.latency.timer import Timer
from densenas.search.method import Sizing
from densenas.search.prune.teacher import teachers_recipe
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run
from densenas.train.trial.probe import Probe, balanced_percent

# A size is known by its side: that of a square with as many pixels.
_SIDES_PX = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 288, 320, 384, 448, 512, 640)
# Parents were trained at this size, and gain from it even where images must be enlarged.
_PRETRAINED_PX = 224
# A search makes a parent about this much faster at little loss. The largest input at which the
# whole parent takes this many budgets is its reach.
_CUT = 2.0
# Up to this cut, a thinner network on a larger input can still be the more accurate.
_DEEPEST_CUT = 4.5
# A heavier parent is fetched when the lighter one reaches the first, and tried from the second.
_ROOMY_PX, _LEAST_REACH_PX = 160, 128
_LARGER_SIZES, _MOST_SIZES = 3, 12
# From this side on, a size has at most so many times the pixels of the one before it.
_LEAST_USEFUL_PX, _WIDEST_GAP = 64, 3
_PROBE_IMAGES, _PROBE_BATCH = 1024, 64
_TIMING_S, _TIMED_BATCH = 0.6, 8
# The parent's fine-tuning and the winner's training together, in whole steps of the parent.
_STEPS_OF_PARENT = 1.8
# Without a time limit, a parent may take this long. That is 20 minutes for the usual schedule.
_USUAL_S_PER_IMAGE = 0.06
# A parent that takes under this share of the budget will meet it, whatever the table says.
_SURELY_FITS = 0.8


def _sides_for(frame: tuple[int, int]) -> list[int]:
    return [side for side in _SIDES_PX if side <= max(_PRETRAINED_PX, side_of(frame))]


def fitting_side(
    space: ParentSpace, timer: Timer, target_ms: float, frame: tuple[int, int]
) -> int | None:
    """The largest at which the whole parent meets the budget, in the frame's proportions."""

    def time_ms(side_px: int) -> float:
        parent = space.for_int8(timer.backend.int8_form).parent(shaped_like(frame, side_px))
        return timer.time_ms(parent.whole, _TIMING_S, at_least=1)

    return largest_that_fits(_sides_for(frame), time_ms, target_ms)


def _with_sizes(
    space: ParentSpace, timer: Timer, target: tuple[float, float], frame: tuple[int, int]
) -> ParentSpace:
    """The whole parent's size, and larger ones at which a thinner network fits the budget."""
    low, high = (fitting_side(space, timer, ms, frame) or _SIDES_PX[0] for ms in target)
    high = max(low, high)
    # A small input's time is mostly overhead, so twice its side can still be far from the limit.
    thinnest = fitting_side(space, timer, _DEEPEST_CUT * target[1], frame) or 0
    most = max(2 * high, thinnest, 96)
    # Networks halve their maps five times, so multiples of 32 waste nothing on padding.
    larger = [s for s in _sides_for(frame) if s % 32 == 0 and low < s <= most]
    beyond = [side for side in larger if side > high][_LARGER_SIZES:]
    sides = sorted({low, high, *larger} - {*beyond})
    # Rounding to the frame's proportions can leave a wide gap, as from 48×64 to 96×128.
    between = [
        (a + b) // 2
        for a, b in pairwise(sides)
        if a >= _LEAST_USEFUL_PX
        and math.prod(shaped_like(frame, b)) > _WIDEST_GAP * math.prod(shaped_like(frame, a))
    ]
    sizes = rising_sizes(frame, sorted(sides + between))
    return space.at_sizes(sizes[: _MOST_SIZES - 1] + sizes[_MOST_SIZES - 1 :][-1:])


def _worth_measuring(
    space: ParentSpace, timer: Timer, sizing: Sizing, deadline_s: float | None
) -> ParentSpace:
    """Without the candidates that cannot win, or whose graphs there is no time to load."""

    def whole_ms(size: tuple[int, int]) -> float:
        return timer.time_ms(space.for_int8(timer.backend.int8_form).parent(size).whole, _TIMING_S)

    if whole_ms(space.input_size) <= _SURELY_FITS * sizing.target_ms[0]:
        log.info("The whole parent fits the budget at the largest size, so only that is measured.")
        return space.at_sizes(space.sizes[-1:]).replace(whole_layers=True)
    if deadline_s is None:
        return space
    rising = [space.at_sizes(space.sizes[: 1 + n]) for n in range(len(space.sizes))]
    if whole_ms(space.sizes[0]) <= sizing.target_ms[0]:
        rising.insert(0, rising[0].replace(whole_layers=True))
    allowed_s = LOADING_SHARE * (deadline_s - time.monotonic())

    def loading_s(one: ParentSpace) -> float:
        return layers_to_load(one) * timer.loading_s_per_layer

    if (found := largest_that_fits(rising, loading_s, allowed_s) or rising[0]) != space:
        log.warning(
            "Loading the whole table's graphs would take about %s, which is too much of "
            "--max-minutes. It gets fewer candidates, and about %s.",
            *(duration(loading_s(one)) for one in (space, found)),
        )
    return found


def _probed(images: Images) -> Images:
    return images.take(np.random.default_rng(0).permutation(len(images))[:_PROBE_IMAGES])


@torch.no_grad()
def probe_top1(space: ParentSpace, side: InputSize, data: Data, ranks: Distributed) -> float:
    """The balanced validation accuracy of a linear classifier on the parent's own features."""
    model = load_model(space.name, side)
    body = ranks.place(body_of(model.network))
    some = _probed(data.train)
    whole_frame = model.preprocessing.replace(crop_fraction=None)
    loader = Loader(some, whole_frame, ranks)
    batches = [(body(x).flatten(1).cpu(), y.cpu()) for x, y in loader.once(_PROBE_BATCH)]
    features, labels = map(torch.cat, zip(*batches, strict=True))
    readable = (labels != UNREADABLE).numpy()
    features, kept = features[readable], labels.numpy()[readable]
    right = Probe(kept, some.groups[loader.positions][readable]).right(features)
    return balanced_percent(kept, right)


def run_s_per_image(space: ParentSpace, size: tuple[int, int], ranks: Distributed) -> float:
    """What each image that a training sees costs a whole run inside that parent."""
    with torch.random.fork_rng(devices=[]):
        network = ranks.place(build_network(space.parent(size)))
    images = torch.ones(_TIMED_BATCH, space.channels, *size, device=ranks.device)
    for _ in range(2):  # The first step chooses kernels.
        began_s = time.perf_counter()
        (loss := network(images.contiguous(memory_format=ranks.memory_format)).sum()).backward()
        float(loss.detach())  # This waits for a GPU.
    return _STEPS_OF_PARENT * (time.perf_counter() - began_s) / (_TIMED_BATCH * ranks.size)


def _parents_in_reach(
    run: Run, first: ParentSpace, sizing: Sizing, timer: Timer, frame: tuple[int, int]
) -> dict[ParentSpace, tuple[tuple[int, int], float]]:
    """Each with the size that a search inside it can afford, and the seconds that its run takes."""
    recipe = teachers_recipe(sizing.settings).resolved(preset="pretrained")
    steps = recipe.total_steps(max(1, len(run.data.train) // recipe.batch_size))
    images = steps * recipe.batch_size
    allowed_s = run.deadline_s - time.monotonic() if run.deadline_s else _USUAL_S_PER_IMAGE * images

    def reach_px(space: ParentSpace) -> int:
        return fitting_side(space, timer, _CUT * sizing.target_ms[1], frame) or _SIDES_PX[0]

    def planned(space: ParentSpace, side_px: int) -> tuple[tuple[int, int], float]:
        size = shaped_like(frame, side_px)
        return size, images * run_s_per_image(space, size, run.ranks)

    found = {first: planned(first, last_px := reach_px(first))}
    for name in sizing.others:
        if last_px < _ROOMY_PX:
            break
        try:
            space = load_space(name).adapt(classes=first.classes)
        except UnavailableError as error:
            log.warning("%s is left out. %s", name, error)
            continue
        assert isinstance(space, ParentSpace)
        if (last_px := reach_px(space)) < _LEAST_REACH_PX:
            continue
        if (plan := planned(space, last_px))[1] > allowed_s:
            log.info(
                "A run inside %s would take about %s, so it and larger parents are left out. Give "
                "--max-minutes to allow for them.",
                *(name, duration(plan[1])),
            )
            break
        found[space] = plan
    return found


def _noise_points(top1: float, images: Images) -> float:
    """Two standard errors of a balanced accuracy on the probe's images."""
    sample = _probed(images)
    groups = np.bincount(np.unique(np.stack([sample.labels, sample.groups]), axis=1)[0])
    return 2 * math.sqrt(top1 * (100 - top1) * np.sum(1 / groups[groups > 0])) / np.sum(groups > 0)


def _best_parent(
    run: Run, first: ParentSpace, sizing: Sizing, frame: tuple[int, int]
) -> ParentSpace:
    """Of those whose features are as good as the best within noise, the quickest to train."""
    log.info("Choosing the parent and its input sizes.")
    with open_backend(sizing.backend) as backend:
        plans = _parents_in_reach(run, first, sizing, Timer(backend), frame)
    if len(plans) == 1:
        return first
    scores = {}
    for space, (size, run_s) in plans.items():
        scores[space] = probe_top1(space, size, run.data, run.ranks.alone)
        log.info(
            "%s is in reach at %dx%d px, where its features give %.1f%%. Its run takes about %s.",
            *(space.name, *size, scores[space], duration(run_s)),
        )
    least = max(scores.values()) - _noise_points(max(scores.values()), run.data.train)
    return min((s for s in scores if scores[s] >= least), key=lambda space: plans[space][1])


def choose_parent(run: Run, first: ParentSpace, sizing: Sizing) -> ParentSpace:
    """`first`, or one of the others that there is room and time for, and that suits the data."""
    target, frame = sizing.target_ms, usual_size(run.data.train)
    best = _best_parent(run, first, sizing, frame) if sizing.others else first
    with open_backend(sizing.backend) as backend:
        timer, size = Timer(backend), sizing.input_size
        best = best.adapt(size) if size else _with_sizes(best, timer, target, frame)
        best = _worth_measuring(best, timer, sizing, run.deadline_s)
    listed = ", ".join(f"{height}x{width}" for height, width in best.input_sizes)
    log.info(
        "The search is inside %s, at %s px. Give --space or --input-size to choose.",
        best.name,
        listed,
    )
    return best
