"""A short trial that decides whether crops and mirroring keep the images' labels.

A short training cannot show what either gains, since both pay only over many epochs. It shows
well what they destroy. So each is used where it is shown to be harmless for every class.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.ops.primitives import Shape
from densenas.core.progress import Progress
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.dense import SMALL_PX
from densenas.core.spaces.encoding import Array
from densenas.data.batches.augmentation import (
    Augment,
    Augmentation,
    Mirror,
    augment_batch,
    resized_batch,
)
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.data.readers.reader import some
from densenas.data.sets.images import Images, usual_size
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.plans import Plan
from densenas.train.engine.recipe import Recipe
from densenas.train.run import Run
from densenas.train.trial.evidence import Evidence
from densenas.train.trial.probe import (
    Probe,
    random_features,
    trained_features,
)

R = TypeVar("R", bound=Recipe)
_IMAGES, _OF_EACH_CLASS, _MOST_IMAGES, _BATCH = 768, 16, 2048, 32
_TRAINED_PX, _RANDOM_PX = 160, 32
# Crops are cut from images this much larger than the probe's, so that they stay sharp.
_CROP_MARGIN = 1.4


@dataclass(frozen=True)
class _Results:
    """The scores of classifiers that also learnt from such images."""

    evidence: Evidence
    with_mirrored: Array
    with_upside_down: Array
    crops: Array | None
    # Those that cannot be judged, because the trial saw too little of them.
    unknown_classes: list[int]


def _scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, round(factor * size[0])), max(1, round(factor * size[1]))


@torch.no_grad()
def _try(
    images: Images,
    seen: Preprocessing,
    model: Model | None,
    crops: bool,
    ranks: Distributed,
) -> _Results:
    count = min(max(_IMAGES, _OF_EACH_CLASS * len(np.unique(images.labels))), _MOST_IMAGES)
    side_px = math.sqrt(math.prod(seen.input_size))
    size = _scaled(seen.input_size, min(1, (_TRAINED_PX if model else _RANDOM_PX) / side_px))
    features = (
        trained_features(model.at_size(size), ranks)
        if model
        else random_features(len(seen.mean), ranks)
    )
    fed = seen.replace(input_size=_scaled(size, _CROP_MARGIN if crops else 1))
    loader, rng, rows = (
        Loader(sample := images.balanced_sample(count), fed, ranks),
        np.random.default_rng(0),
        [],
    )
    with Progress("Trying crops and mirroring", len(sample), "images") as bar:
        for large, labels in loader.once(_BATCH):
            views = [plain := resized_batch(large, size), plain.flip(3), plain.flip(2)]
            if crops:
                # These are as small as any that training makes, which errs on the safe side.
                cut = augment_batch(large, Augmentation("photo"), rng, cropped=False)
                views.append(resized_batch(cut, size))
            rows.append([labels.cpu(), *(features(view).cpu() for view in views)])
            bar.update(len(labels))
    labels, *views = map(torch.cat, zip(*rows, strict=True))
    if not (readable := labels != UNREADABLE).any():
        raise DensenasError("None of the training images that were tried can be read.")
    plain, mirrored, upside_down, *cropped = (view[readable] for view in views)
    groups = sample.groups[loader.positions][readable.numpy()]
    probe = Probe(kept := labels[readable].numpy(), groups)
    evidence = Evidence(kept, groups, probe.scores([plain], [plain])[0])
    return _Results(
        evidence,
        probe.scores([plain, mirrored], [plain])[0],
        probe.scores([plain, upside_down], [plain])[0],
        probe.scores([plain, *cropped], cropped)[0] if cropped else None,
        [*evidence.unrecognised, *np.setdiff1d(images.labels, kept).tolist()],
    )


def _decide(
    found: _Results, mirror: Mirror | None, class_names: Sequence[str], kind: Augment | None = None
) -> tuple[Augmentation, str]:
    """The choice, and sentences that give it with its evidence."""
    evidence, known = found.evidence, not found.unknown_classes
    across, crop, over = known and evidence.allows_mirroring(found.with_mirrored), False, False
    if found.crops is not None and known:
        crop = evidence.allows_crops(found.crops)
        # Without crops there is little variety left, and parts under a camera have no upright.
        over = not crop and evidence.allows_mirroring(found.with_upside_down)
    tried: Mirror = ("both" if over else "left-right") if across else "up-down" if over else "none"
    chosen = Augmentation(kind or ("photo" if crop else "light"), mirror or tried)
    mirroring = {
        "none": "without mirroring",
        "left-right": "mirrored from left to right",
        "up-down": "mirrored from top to bottom",
        "both": "mirrored both ways",
    }[chosen.mirror]
    figures = [
        f"{evidence.percent(evidence.plain):.0f}% right on whole frames",
        *([] if found.crops is None else [f"{evidence.percent(found.crops):.0f}% on crops"]),
        f"{evidence.percent(found.with_mirrored):.0f}% after learning from mirrored images",
    ]
    said = (
        f"Training sees {'random crops' if chosen.least_area else 'the whole frame'}, "
        f"{mirroring} (--augment {chosen.kind} --mirror {chosen.mirror}). In a trial on "
        f"{len(evidence.labels):,} images, a linear probe got "
        f"{', '.join(figures[:-1])}, and {figures[-1]}."
    )
    if not known:
        said += (
            f" It could not recognise {some(class_names[n] for n in found.unknown_classes)}, so it "
            "cannot show that a change is harmless. If you know that mirroring is, give --mirror."
        )
    return chosen, said


def settle_preprocessing(
    run: Run,
    settings: R,
    images: Images,
    shape: Shape,
    donor: Model | None,
    begun: Plan | None,
    typical: Images,
) -> tuple[R, Preprocessing, str | None]:
    """Settings with nothing left to decide, the preprocessing, and what a trial found, if any.

    The trial learns from `images`, and `typical` ones give the normalisation. Crops are tried only
    for a pretrained `donor`, and only on images that are not tiny.
    """
    resize = begun.resizes_with(donor) if begun else None
    even = begun.even_channels if begun else True
    seen = preprocessing_for(
        typical, shape, settings.crop_fraction, run.data.pixel_range, donor, resize, even
    )

    def tried() -> tuple[Augmentation, str]:
        crops = bool(donor and donor.parent) and any(max(i.size) > SMALL_PX for i in images.probe())
        kind, pictures = run.task.AUGMENT, images.as_classified()
        how = seen.replace(input_size=usual_size(pictures), crop_fraction=None) if kind else seen
        found = _try(pictures, how, donor, crops and not kind, run.ranks.alone)
        return _decide(found, settings.mirror, (*run.data.class_names, "the background"), kind)

    said = None
    if settings.augment == "auto":
        chosen, said = run.ranks.decide(tried)
        log.info("%s", said)
        if chosen.least_area and settings.crop_fraction is None and not run.task.AUGMENT:
            log.info("If the edges of your frames never matter, --crop 0.875 may be more accurate.")
        settings = settings.replace(augment=chosen.kind, mirror=chosen.mirror)
    settings = settings.completed()
    return settings, seen.replace(crop_fraction=settings.crop_fraction or None), said
