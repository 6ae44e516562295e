"""Accuracy of a network on labelled images."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.storage.records import Record, added
from densenas.search.data.decoder import UNREADABLE
from densenas.search.data.stores import Indices
from densenas.search.engine.distributed import RankFeed
from densenas.search.engine.intervals import interval_percent

_MAX_CONFUSION_CLASSES = 200
_BATCH_PIXELS = 2**17
_MIN_BATCH = 16
_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Threshold(Record):
    """If only the images with at least that confidence are answered. Percentages."""

    confidence: float
    answered: float
    top1: float | None


class Evaluation(Record):
    """Percentages. `confusion` is [true][predicted], and is left out above 200 classes.

    `left_out_images` counts the images that were not scored, since the model was trained on a copy,
    a near twin or their group. Earlier releases scored those, and counted them in `seen_images` and
    `similar_images`. Both are now 0, or None if the model may have seen images that are unknown.
    `top1_interval` and `recall_intervals` are 95% intervals, which allow for the images' `groups`.
    `unknown_classes` counts the images of each class that the model lacks. They are all wrong.
    """

    top1: float
    top5: float
    balanced_top1: float
    largest_class_percent: float
    images: int
    unreadable_images: int
    recall: dict[str, float | None]
    confusion: tuple[tuple[int, ...], ...] | None
    seen_images: int | None = None
    top1_interval: tuple[float, float] | None = None
    thresholds: tuple[Threshold, ...] = ()
    groups: int | None = added(None)
    similar_images: int | None = added(None)
    unknown_classes: dict[str, int] = added({})
    left_out_images: int | None = added(None)
    recall_intervals: dict[str, tuple[float, float]] = added({})


@dataclass(frozen=True)
class Predictions:
    """A row for each readable image. `guesses` holds the five likeliest classes, best first."""

    positions: Indices
    labels: Indices
    guesses: Indices
    confidence: NDArray[np.float64]
    unreadable_images: int


def evaluation_batch_size(input_size: tuple[int, int]) -> int:
    return max(_MIN_BATCH, _BATCH_PIXELS // (input_size[0] * input_size[1]))


@torch.no_grad()
def predict_all(
    network: Callable[[Tensor], Tensor], feed: RankFeed, batch_size: int, temperature: float = 1.0
) -> Predictions:
    """In float32, with each image counted once however many ranks there are."""
    rows = []
    for images, labels in feed.once(batch_size):
        logits = network(images)
        guesses = logits.topk(min(5, logits.shape[1])).indices
        confidence = (logits / temperature).softmax(1).amax(1)
        rows.append(torch.column_stack([labels.float(), confidence, guesses.float()]))
    own = [np.column_stack([feed.positions, torch.cat(rows).cpu().numpy()])] if rows else []
    table = np.concatenate([part for parts in feed.ranks.gather(own) for part in parts])
    readable = table[table[:, 1] != UNREADABLE]
    if not len(readable):
        raise DensenasError("None of the images to evaluate on can be read. Replace them.")
    readable = readable[readable[:, 0].argsort()]
    whole = np.delete(readable, 2, 1).astype(np.int64)
    return Predictions(
        whole[:, 0], whole[:, 1], whole[:, 2:], readable[:, 2], len(table) - len(readable)
    )


def score(
    predictions: Predictions, class_names: tuple[str, ...], groups: Indices | None = None
) -> Evaluation:
    """`groups` has a number for each image of the feed. By default each stands alone."""
    groups = predictions.positions if groups is None else groups[predictions.positions]
    truth, guesses, classes = predictions.labels, predictions.guesses, len(class_names)
    right = guesses[:, 0] == truth
    counts, hits = (np.bincount(each, minlength=classes) for each in (truth, truth[right]))
    recall = [100 * hit / n if n else None for hit, n in zip(hits, counts, strict=True)]
    confusion = None
    if classes <= _MAX_CONFUSION_CLASSES:
        cells = np.bincount(truth * classes + guesses[:, 0], minlength=classes**2)
        confusion = cells.reshape(classes, classes).tolist()
    answered = {least: right[predictions.confidence >= least] for least in _THRESHOLDS}
    members = {name: truth == label for label, name in enumerate(class_names) if counts[label]}
    return Evaluation(
        top1=100 * hits.sum() / len(truth),
        top5=100 * (guesses == truth[:, None]).any(1).mean(),
        balanced_top1=float(np.mean([value for value in recall if value is not None])),
        largest_class_percent=100 * counts.max() / len(truth),
        images=len(truth),
        unreadable_images=predictions.unreadable_images,
        recall=dict(zip(class_names, recall, strict=True)),
        confusion=confusion,
        top1_interval=interval_percent(right, groups),
        recall_intervals={n: interval_percent(right[m], groups[m]) for n, m in members.items()},
        groups=len(np.unique(groups)),
        thresholds=tuple(
            Threshold(
                confidence=least,
                answered=100 * len(some) / len(truth),
                top1=100 * some.mean() if len(some) else None,
            )
            for least, some in answered.items()
        ),
    )


def score_network(
    network: Callable[[Tensor], Tensor],
    feed: RankFeed,
    class_names: tuple[str, ...],
    batch_size: int,
) -> Evaluation:
    return score(predict_all(network, feed, batch_size), class_names)
