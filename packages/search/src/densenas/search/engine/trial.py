"""A short trial that decides whether crops and mirroring keep the images' labels.

A short training cannot show what either gains, since both pay only over many epochs. It shows
well what they destroy. So each is used unless it costs accuracy.
"""

import math
import time
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.progress import Progress
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.dense import SMALL_PX
from densenas.core.time_limits import TRIAL_SHARE, end_of_share
from densenas.search.data.augmentation import Augmentation, Mirror, augment_batch, resized_batch
from densenas.search.data.decoder import UNREADABLE
from densenas.search.data.feed import Feed
from densenas.search.data.images import Images
from densenas.search.data.splitting import Mask
from densenas.search.data.stores import Indices
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.probing import (
    Probe,
    balanced_percent,
    random_features,
    trained_features,
)
from densenas.search.engine.recipe import Recipe

R = TypeVar("R", bound=Recipe)
_IMAGES, _FEWEST_IMAGES, _CLASSES, _BATCH = 768, 192, 100, 32
_TRAINED_PX, _RANDOM_PX = 160, 32
# Crops are cut from images this much larger than the probe's, so that they stay sharp.
_CROP_MARGIN = 1.4
# The share of its lead over chance that a classifier must keep.
_KEPT_IN_CROPS, _KEPT_MIRRORED = 0.85, 0.9
# Crops are a little harder in any case. They may cause this many times the errors.
_MOST_ERRORS = 1.6
# A class is ruined if it loses this share of its images, and that is so many standard errors.
_RUINED_SHARE, _SURE = 0.25, 3.0


@dataclass(frozen=True)
class _Results:
    """Whether each validation image was classified rightly, in each part of the trial."""

    labels: Indices
    groups: Indices
    plain: Mask
    # Of classifiers that also learnt from such images. Only crops are judged as crops.
    with_mirrored: Mask
    with_upside_down: Mask
    crops: Mask | None

    def percent(self, right: Mask) -> float:
        return balanced_percent(self.labels, right)

    @property
    def chance_percent(self) -> float:
        return 100 / len(set(self.labels))

    @property
    def conclusive(self) -> bool:
        chance = self.chance_percent / 100
        error = math.sqrt(chance * (1 - chance) / len(self.labels))
        return self.percent(self.plain) > self.chance_percent + 100 * _SURE * error

    def would_show_loss(self, share: float) -> bool:
        """Whether losing that share of the lead over chance would stand out from the noise."""
        in_class = [self.labels == label for label in np.unique(self.labels)]
        recalls = np.array([self.plain[members].mean() for members in in_class])
        parts = [len(np.unique(self.groups[members])) for members in in_class]
        error_percent = 100 * math.sqrt(np.sum(recalls * (1 - recalls) / parts)) / len(parts)
        return share * (self.percent(self.plain) - self.chance_percent) > error_percent

    def keeps_labels(self, right: Mask, share: float) -> bool:
        lead, plain_lead = (self.percent(r) - self.chance_percent for r in (right, self.plain))
        counts = np.bincount(self.labels)
        lost, won = (
            np.bincount(self.labels[m], minlength=len(counts))
            for m in (self.plain & ~right, right & ~self.plain)
        )
        ruined = lost - won > np.maximum(_RUINED_SHARE * counts, _SURE * np.sqrt(lost + won))
        return self.conclusive and lead >= share * plain_lead and not ruined.any()


def _sample(images: Images) -> Images:
    """About as many of each class."""
    order = np.random.default_rng(0).permutation(len(images))
    order = order[np.isin(images.labels[order], np.unique(images.labels)[:_CLASSES])]
    order = order[np.argsort(images.labels[order], kind="stable")]
    labels = images.labels[order]
    place_in_class = np.arange(len(order)) - np.searchsorted(labels, labels)
    return images.take(np.sort(order[np.argsort(place_in_class, kind="stable")[:_IMAGES]]))


def _scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, round(factor * size[0])), max(1, round(factor * size[1]))


@torch.no_grad()
def _try(
    images: Images,
    seen: Preprocessing,
    model: Model | None,
    crops: bool,
    ranks: Distributed,
    end_s: float,
) -> _Results:
    features = trained_features(model, ranks) if model else random_features(len(seen.mean), ranks)
    side_px = math.sqrt(math.prod(seen.input_size))
    size = _scaled(seen.input_size, min(1, (_TRAINED_PX if model else _RANDOM_PX) / side_px))
    fed = seen.replace(input_size=_scaled(size, _CROP_MARGIN if crops else 1))
    feed, rng, rows = Feed(some := _sample(images), fed, ranks), np.random.default_rng(0), []
    with Progress("Trying crops and mirroring", len(some), "images") as bar:
        for large, labels in feed.once(_BATCH):
            views = [plain := resized_batch(large, size), plain.flip(3), plain.flip(2)]
            if crops:
                # These are as small as any that training makes, which errs on the safe side.
                cut = augment_batch(large, Augmentation("photo"), rng, cropped=False)
                views.append(resized_batch(cut, size))
            rows.append([labels.cpu(), *(features(view).cpu() for view in views)])
            bar.update(len(labels))
            if bar.done >= _FEWEST_IMAGES and time.monotonic() > end_s:
                break
    labels, *views = map(torch.cat, zip(*rows, strict=True))
    if not (readable := labels != UNREADABLE).any():
        raise DensenasError("None of the training images that were tried can be read.")
    plain, mirrored, upside_down, *cropped = (view[readable] for view in views)
    groups = some.groups[feed.positions[: len(labels)]][readable.numpy()]
    probe = Probe(kept := labels[readable].numpy(), groups)
    return _Results(
        kept,
        groups,
        probe.right([plain], plain),
        probe.right([plain, mirrored], plain),
        probe.right([plain, upside_down], plain),
        probe.right([plain, *cropped], cropped[0]) if cropped else None,
    )


def _decide(found: _Results, mirror: Mirror | None) -> tuple[Augmentation, str]:
    """The choice, and sentences that give it with its evidence."""
    across, crop, over = found.keeps_labels(found.with_mirrored, _KEPT_MIRRORED), False, False
    telling = True
    if found.crops is not None:
        errors, plain_errors = (100 - found.percent(r) for r in (found.crops, found.plain))
        crop = errors <= _MOST_ERRORS * plain_errors + 1
        # A classifier that hardly sees the defects cannot miss them in a crop.
        telling = found.would_show_loss(1 - _KEPT_IN_CROPS)
        crop = crop and telling and found.keeps_labels(found.crops, _KEPT_IN_CROPS)
        # Without crops there is little variety left, and parts under a camera have no upright.
        over = not crop and found.keeps_labels(found.with_upside_down, _KEPT_MIRRORED)
    tried: Mirror = ("both" if over else "left-right") if across else "up-down" if over else "none"
    chosen = Augmentation("photo" if crop else "light", mirror or tried)
    mirroring = {
        "none": "without mirroring",
        "left-right": "mirrored from left to right",
        "up-down": "mirrored from top to bottom",
        "both": "mirrored both ways",
    }[chosen.mirror]
    evidence = [
        f"{found.percent(found.plain):.0f}% right on whole frames",
        *([] if found.crops is None else [f"{found.percent(found.crops):.0f}% on crops"]),
        f"{found.percent(found.with_mirrored):.0f}% after learning from mirrored images",
    ]
    doubted = "either is" if not found.conclusive else None if telling else "crops are"
    weak = f" That is too near chance to show that {doubted} harmless." if doubted else ""
    return chosen, (
        f"Training sees {'random crops' if crop else 'the whole frame'}, {mirroring} (--augment "
        f"{chosen.kind} --mirror {chosen.mirror}). In a trial on {len(found.labels):,} images, a "
        f"simple classifier got {', '.join(evidence[:-1])}, and {evidence[-1]}.{weak}"
    )


def settle_augmentation(
    settings: R,
    images: Images,
    seen: Preprocessing,
    model: Model | None,
    ranks: Distributed,
    end_s: float | None = None,
) -> tuple[R, str | None]:
    """Settings with nothing left to decide, and what a trial found if one was needed.

    `seen` is how the network sees the training `images`, and `model` has the weights that it
    starts from. Crops are tried only for a pretrained one, and only on images that are not tiny.
    """
    if settings.augment != "auto":
        return settings.completed(), None

    def tried() -> tuple[Augmentation, str]:
        until_s = end_of_share(TRIAL_SHARE, end_s) or math.inf
        crops = bool(model and model.parent) and any(max(i.size) > SMALL_PX for i in images.probe())
        return _decide(_try(images, seen, model, crops, ranks.alone, until_s), settings.mirror)

    chosen, said = ranks.decide(tried)
    log.info("%s", said)
    if chosen.least_area and settings.crop_fraction is None:
        log.info("If the edges of your frames never matter, --crop 0.875 may be more accurate.")
    return settings.replace(augment=chosen.kind, mirror=chosen.mirror).completed(), said
